"""Maps three source folders to packages. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["openstl_llmdiff*"]),
        *find_packages("kernels"),
        "openstl_llmdiff.configs",
    ],
    package_dir={"llmdiff_kernels": "kernels/llmdiff_kernels", "openstl_llmdiff.configs": "configs"},
    package_data={
        "openstl_llmdiff.checkpoints": ["weights/*"],
        "openstl_llmdiff.configs": ["*/*.py"],
        "openstl_llmdiff.products.map": ["*.html", "*.css", "*.js"],
    },
)
