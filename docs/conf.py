"""Sphinx settings. To build the site: sphinx-build -W docs build/site"""

import kbest

project = "kbest"
release = kbest.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3  # so that links to headings work both here and in a Markdown viewer
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"  # the Parameters sections give the types, with shapes
default_role = "code"
smartquotes = False  # the docstrings quote string literals
# Types name shapes, such as (n, states), which must not be read as cross-references.
napoleon_use_param = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"kbest {release}"
html_show_copyright = False
