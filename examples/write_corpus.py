"""Writes the demo's training text: the reference pages that come with Python."""

from pathlib import Path
from pydoc_data.topics import topics

# Prose alone, a paragraph a line: code samples, tables and headings do not end with a full stop.
paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
text = "\n".join(paragraph for paragraph in paragraphs if paragraph.endswith("."))
Path(__file__).with_name("python-docs.txt").write_text(text, encoding="utf-8")
