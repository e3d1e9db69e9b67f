"""Downloads a pinned checkpoint into a folder of checkpoints, and finds it there again."""

import re
from collections.abc import Callable
from pathlib import Path

from glmpatch.checkpoint.presets import pinned_revision
from glmpatch.errors import GlmpatchError
from glmpatch.host.files import make_writable, write_atomically

# The names carry the version of the layout.
_REVISION = "revision.v1"
_AUDITED = ".audited.v1"


def download(
    root: Path, hub_id: str, commit: Callable[[], None], check: Callable[[Path], None] | None = None
) -> Path:
    """Return the audited checkpoint's folder. Files that are already whole are not fetched again.

    `commit` makes what has been written so far outlast this container. `check` sees the
    folder when it holds only the config and the index, and raises if no weights are wanted.
    """
    import huggingface_hub

    from glmpatch.checkpoint.audit import Audit, audit_checkpoint
    from glmpatch.serving.doctor.hub import SMALL_FILES, audit_index

    def require_fit(audit: Audit) -> None:
        if not audit.is_fit:
            findings = "\n".join(str(finding) for finding in audit.findings if finding.is_error)
            raise GlmpatchError(f"{hub_id} at {revision} is not fit to serve:\n{findings}")

    home = make_writable(root / hub_id)
    try:
        if not (revision := _revision(home, hub_id)):
            revision = str(huggingface_hub.model_info(hub_id).sha)
            write_atomically(home / _REVISION, _checked(revision, "The hub"))
            commit()  # A resumed download must not move on to a later upload.
        folder = home / revision
        if (folder / _AUDITED).exists():
            return folder
        huggingface_hub.snapshot_download(
            hub_id, revision=revision, local_dir=folder, allow_patterns=SMALL_FILES
        )
        require_fit(audit_index(folder))
        if check:
            check(folder)
        print(f"Downloading {hub_id} at revision {revision}", flush=True)
        try:
            huggingface_hub.snapshot_download(hub_id, revision=revision, local_dir=folder)
        finally:
            commit()
    except GlmpatchError:
        raise
    except Exception as error:  # The hub, its HTTP client and Xet share no base class.
        raise GlmpatchError(
            f"The download of {hub_id} stopped; a rerun resumes: {error}"
        ) from error
    audit = audit_checkpoint(folder)
    print(*audit.findings, sep="\n")
    require_fit(audit)
    (folder / _AUDITED).touch()
    commit()
    return folder


def locate(root: Path, hub_id: str) -> Path:
    """The folder of a checkpoint that has been downloaded and has passed the audit."""
    revision = _revision(root / hub_id, hub_id)
    if not (revision and (root / hub_id / revision / _AUDITED).exists()):
        raise GlmpatchError(f"{hub_id} is not ready. First: modal run serve_modal.py::prepare")
    return root / hub_id / revision


def _revision(home: Path, hub_id: str) -> str | None:
    if (pinned := pinned_revision(hub_id)) or not (home / _REVISION).exists():
        return pinned
    return _checked((home / _REVISION).read_text().strip(), str(home / _REVISION))


def _checked(revision: str, source: str) -> str:
    if not re.fullmatch("[0-9a-f]{40}", revision):
        raise GlmpatchError(f"{source} gives {revision[:80]!r}, which is not a commit hash.")
    return revision
