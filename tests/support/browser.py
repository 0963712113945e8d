"""Opens a file in Chromium, with no network."""

import os
import shutil
import subprocess
import tempfile

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
FLAGS += ["--no-sandbox"] * (os.geteuid() == 0)


def opened(file, *flags):
    """Returns what the browser printed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [CHROMIUM or "chromium", *FLAGS, *flags, f"--user-data-dir={profile}", file.as_uri()]
        return subprocess.run(command, capture_output=True, check=True, text=True, timeout=90).stdout
