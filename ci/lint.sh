#!/usr/bin/env bash
# Style on all the code; types and the direction of imports on the source.
set -euo pipefail
cd "$(dirname "$0")/.."
ci/setup.sh dev
.venv/bin/ruff check
.venv/bin/ruff format --check
.venv/bin/mypy
.venv/bin/lint-imports --no-cache | tail -n +10
