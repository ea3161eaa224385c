"""Images in a folder of their own: built by buildah, and run by bubblewrap with no engine."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[3]


class Store:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._buildah = [
            *("buildah", "--storage-driver=overlay", "--storage-opt=overlay.skip_mount_home=true"),
            *(f"--root={folder}/images", f"--runroot={folder}/run"),
        ]

    def buildah(self, *arguments):
        return subprocess.check_output([*self._buildah, *arguments], text=True).strip()

    def has(self, name):
        command = [*self._buildah, "inspect", "--type=image", name]
        return not subprocess.run(command, capture_output=True).returncode

    def add(self, name, folder, environment):
        """An image of this folder."""
        with self._container("scratch") as container:
            self.buildah("add", "--quiet", container, folder, "/")
            self.buildah("config", *(f"--env={k}={v}" for k, v in environment.items()), container)
            self.buildah("commit", "--quiet", container, name)

    def build(self, name, context, *options):
        fixed = "--isolation=chroot", "--layers", "--pull-never", "--format=docker"
        subprocess.run([*self._buildah, "bud", *fixed, "-t", name, *options, context], check=True)

    @contextmanager
    def runner(self, name):
        """Gives a function that makes the command line for a container of the image.

        That has the image's own user, variables and entry point, no capabilities, and a read-only
        root with an empty /tmp. It shares the caller's network.
        """
        config = json.loads(self.buildah("inspect", "--type=image", name))["OCIv1"]["config"]
        with self._container(name) as container:
            root = self.buildah("mount", container)

            def command(*arguments, entrypoint=None, data=None):
                """`data` is a folder, seen read-only at /mnt."""
                user = config["User"]
                return [
                    *("bwrap", "--die-with-parent", "--unshare-pid", "--ro-bind", root, "/"),
                    *("--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"),
                    *("--ro-bind", "/etc/hosts", "/etc/hosts"),
                    *(("--ro-bind", str(data), "/mnt") if data else ()),
                    *("--chdir", config["WorkingDir"], "env", "--ignore-environment"),
                    *config["Env"],
                    *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"),
                    *("--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"),
                    *([entrypoint] if entrypoint else config["Entrypoint"]),
                    *map(str, arguments),
                ]

            Path(root, "etc/hosts").touch()  # an engine makes this mount point
            yield command

    def close(self):
        """A build that fails leaves containers and mounts, which would keep the folder."""
        self.buildah("rm", "--all")
        points = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        for point in sorted(points, reverse=True):
            if Path(point).is_relative_to(self.folder / "images"):
                subprocess.run(["umount", point], check=True)

    @contextmanager
    def _container(self, image):
        container = self.buildah("from", "--pull-never", image)
        try:
            yield container
        finally:
            self.buildah("rm", container)
