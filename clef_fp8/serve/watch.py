"""Keep the fingerprint true while the server runs."""

from clef_fp8.checkpoint.store import Folder
from clef_fp8.serve.release import Release, ServeError, hash_file, hash_weights


class WeightWatch:
    """Hashes the weights and notices a later change. Make it before they are loaded.

    The files stay in use after the load: `lm_head` is read by the row, and on a CPU the backbone is mapped from them.
    """

    def __init__(self, release: Release) -> None:
        self.store = Folder(release.folder)
        self.stats = {file: self.store.stat(file) for file in release.weight_files}
        self.sha256_by_file = hash_weights(release)
        self.changed_file: str | None = None

    def check(self) -> None:
        """Raise ServeError, now and ever after, once a file has held other bytes than were hashed."""
        if not self.changed_file:
            self.changed_file = next((file for file in self.stats if not self.is_intact(file)), None)
        if self.changed_file:
            raise ServeError(f"{self.changed_file} changed after the server hashed it. Restart the server.")

    def is_intact(self, file: str) -> bool:
        try:
            stat = self.store.stat(file)
            # A chown or a new hard link changes the file stat too, so the bytes decide.
            if stat != self.stats[file] and hash_file(self.store.path / file) != self.sha256_by_file[file]:
                return False
        except OSError:
            return False
        self.stats[file] = stat
        return True
