"""Sphinx's settings. `make docs` builds from the repository's root, so links work as they do on GitHub."""

import inspect

from sphinx.application import Sphinx

import openstl_llmdiff
from openstl_llmdiff import products, registry

project = "openstl-llmdiff"
release = openstl_llmdiff.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "data", "work_dirs"]  # not searched at all, as they can be huge

myst_enable_extensions = ["html_image"]
myst_heading_anchors = 3
smartquotes = False  # which would turn an option's -- into a dash

default_role = "code"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True

html_theme = "nature"
html_show_copyright = False
html_copy_source = False

# These packages load their names on first use, and autodoc would silently leave out those not yet loaded.
for package in openstl_llmdiff, products:
    for public_name in package.__all__:
        setattr(package, public_name, getattr(package, public_name))


def config_types() -> str:
    """A section for each type that the registries hold, under the name that a config gives it."""
    lines = []
    for group in vars(registry).values():
        if not isinstance(group, registry.LazyRegistry):
            continue
        lines += [group.name.capitalize(), "-" * len(group.name), ""]
        for name in group.types:
            # A network is registered as a function that wraps its class.
            registered = inspect.unwrap(group.get(name))
            lines += [name, "~" * len(name), ""]
            lines += [f".. autoclass:: {registered.__module__}.{registered.__name__}", "   :no-index:", ""]
    return "\n".join(lines)


def add_config_types(_app: Sphinx, page: str, source: list[str]) -> None:
    """Append the registered types to their page, whose text is the one item of `source`."""
    if page == "docs/reference/config-types":
        source[0] += "\n" + config_types()


def setup(app: Sphinx) -> None:
    """Sphinx calls this before it reads the pages."""
    app.connect("source-read", add_config_types)
