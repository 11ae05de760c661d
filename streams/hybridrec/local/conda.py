"""A program that installs a conda-forge package into a directory.

It runs as a separate process, because rattler's threads can abort an interpreter that exits while they run.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install_package(package_spec: str, prefix: Path) -> None:
    """Install `package_spec` and its dependencies under `prefix`, with a package cache next to it."""
    cache_directory = prefix.parent / "conda"
    gateway = rattler.Gateway(cache_dir=cache_directory)
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package_spec], gateway, virtual_packages=virtual_packages)
    await rattler.install(records, prefix, cache_dir=cache_directory, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_package(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:  # rattler's errors share no base class
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
