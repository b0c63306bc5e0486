"""Writes the demo's training text: the reference pages that come with Python."""

from pathlib import Path
from pydoc_data.topics import topics

Path(__file__).with_name("python-docs.txt").write_text("\n\n".join(topics.values()), encoding="utf-8")
