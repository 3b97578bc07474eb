"""Version gates: whether the installed libraries can serve each media input. Imports none of them."""

from importlib import metadata

from packaging.version import InvalidVersion, Version

# Input -> distribution -> the oldest version that works.
GATES = {
    "image": {"transformers": "5.17", "pillow": "10.3", "torchvision": "0.26"},
    "audio": {"transformers": "5.17", "av": "14", "soxr": "0.5"},
    "video": {"transformers": "5.17", "pillow": "10.3", "torchvision": "0.26", "av": "18"},
}


def _unmet_requirement(distribution: str, needed: str) -> str | None:
    try:
        found = metadata.version(distribution)
        # By release number, so that a vendor's build such as 0.26.0a0+nv counts as 0.26.
        release = Version(found).base_version
        if Version(release) >= Version(needed):
            return None
    except metadata.PackageNotFoundError:
        found = "none"
    except InvalidVersion:
        pass
    return f"needs {distribution} {needed} or newer, found {found}"


def closed_gates() -> dict[str, str]:
    """Return each media input that cannot be served, with the reason."""
    closed = {}
    for name, requirements in GATES.items():
        causes = []
        for distribution, needed in requirements.items():
            cause = _unmet_requirement(distribution, needed)
            if cause:
                causes.append(cause)
        if causes:
            closed[name] = f"the `{name}` input is off: it {'; '.join(causes)}"
    return closed
