"""Tells the native code where NVIDIA's libraries are. It loads them when it first opens a GPU."""

import importlib.machinery
import os

_VARIABLE = "OARLOCK_CUDA_PATH"


def offer_packages() -> None:
    """Names the folders into which pip has put them, unless the user has chosen others."""
    packages = importlib.machinery.PathFinder.find_spec("nvidia")
    if packages and packages.submodule_search_locations:
        os.environ.setdefault(_VARIABLE, os.pathsep.join(packages.submodule_search_locations))


def prefer(folder: str) -> None:
    """Has a folder searched before the others."""
    os.environ[_VARIABLE] = os.pathsep.join(filter(None, [folder, os.getenv(_VARIABLE)]))
