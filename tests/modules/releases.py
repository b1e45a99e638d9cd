"""Where to find what earlier releases stored."""

from pathlib import Path

STORED = Path(__file__).with_name("stored")
