"""Fills the wheel with the tree that `make install` makes, built for glibc 2.28. SRD_ARCH cross-builds."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class InstalledTree(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        arch = os.environ.get("SRD_ARCH") or platform.machine()
        self.staging = tempfile.TemporaryDirectory()
        tree = Path(self.staging.name)
        subprocess.run([f"{self.root}/scripts/portable.sh", arch, tree], check=True)
        # A wheel has no links, so each of the plugin's names becomes a copy.
        files = {str(file): str(file.relative_to(tree)) for file in sorted(tree.rglob("*")) if file.is_file()}
        program = str(tree / "bin/ucx-srd")
        del files[program]
        build_data.update(
            pure_python=False,
            tag=f"py3-none-manylinux_2_28_{arch}",
            shared_scripts={program: "ucx-srd"},
            shared_data=files,
        )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
