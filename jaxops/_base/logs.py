"""The logger that tells, at level DEBUG, which plan or implementation an operator took."""

import logging

logger = logging.getLogger("jaxops")
