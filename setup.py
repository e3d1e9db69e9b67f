"""Lists the packages of the wheel, which come from three folders. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

_NOT_PACKAGES = ["*.__pycache__"]

setup(
    packages=[
        *find_namespace_packages(include=["glmpatch", "glmpatch.*"], exclude=_NOT_PACKAGES),
        *find_namespace_packages("kernels", include=["glmpatch_kernels*"], exclude=_NOT_PACKAGES),
        "glmpatch.submission",
    ],
    package_dir={
        "glmpatch": "glmpatch",
        "glmpatch_kernels": "kernels/glmpatch_kernels",
        "glmpatch.submission": "submission",
    },
    package_data={"": ["*"]},
    exclude_package_data={"": ["*.pyc"], "glmpatch.submission": ["LICENSE", "settings.json"]},
)
