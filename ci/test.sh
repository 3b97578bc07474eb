#!/usr/bin/env bash
# Installs what is needed, lints, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
ci/lint.sh
.venv/bin/pytest "$@"
