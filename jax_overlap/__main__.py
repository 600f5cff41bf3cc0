"""`python -m jax_overlap` is the `jax-overlap` command."""

import sys

from jax_overlap.cli import main

sys.exit(main())
