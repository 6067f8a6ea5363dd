"""A Debian disk with systemd, cgroup v2, podman and crun, made from packages."""

import subprocess
import tempfile
from pathlib import Path

USER = "student"
PACKAGES = """
systemd-sysv udev dbus-user-session libpam-systemd linux-image-amd64 openssh-server sudo procps
podman crun slirp4netns uidmap python3 python3-venv gcc libc6-dev ca-certificates
""".split()
NETWORK = "[Match]\nName=en*\n[Network]\nAddress=10.0.2.15/24\n"


def make_disk(folder):
    """Leaves `disk`, `kernel`, `initrd` and ssh's `key` in the folder, unless they are there."""
    if (folder / "disk").exists():
        return
    folder.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        root = Path(scratch, "root")
        Path(scratch).chmod(0o755)
        include = f"--include={','.join(PACKAGES)}"
        _run("mmdebstrap", "--quiet", "--variant=minbase", include, "bookworm", root)
        _run("chroot", root, "useradd", "--create-home", "--groups", "staff", USER)
        _run("chroot", root, "systemctl", "--quiet", "enable", "systemd-networkd")
        _run("chroot", root, "python3", "-m", "venv", "--without-pip", "/opt/venv")
        (root / "etc/systemd/network/lan.network").write_text(NETWORK)
        (root / "etc/hostname").write_text("localhost\n")
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (folder / "key").unlink(missing_ok=True)
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", folder / "key")
        for home in (root / "root", root / "home" / USER):
            (home / ".ssh").mkdir(exist_ok=True)
            (home / ".ssh/authorized_keys").write_bytes((folder / "key.pub").read_bytes())
        for name, pattern in (("kernel", "vmlinuz-*"), ("initrd", "initrd.img-*")):
            (folder / name).write_bytes(next((root / "boot").glob(pattern)).read_bytes())
        _run("mke2fs", "-q", "-F", "-t", "ext4", "-d", root, folder / "draft", "8G")
        (folder / "draft").rename(folder / "disk")


def _run(*command):
    subprocess.run(command, check=True)
