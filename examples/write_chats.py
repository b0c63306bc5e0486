"""Writes the chat example's records: questions about Python's functions, answered by their docstrings."""

import importlib
import inspect
import json
from pathlib import Path

MODULES = ("builtins", "cmath", "heapq", "itertools", "math", "operator", "os", "shutil", "statistics", "time")

exchanges = []
for module in MODULES:
    for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
        summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
        if not name.startswith("_") and summary.endswith(".") and len(summary) < 80:
            question = {"role": "user", "content": f"What does {module}.{name} do?"}
            exchanges.append([question, {"role": "assistant", "content": summary}])

system = {"role": "system", "content": "Answer briefly."}
pairs = zip(exchanges[::2], exchanges[1::2], strict=False)
lines = [json.dumps({"messages": [system, *first, *second]}) + "\n" for first, second in pairs]
folder = Path(__file__).parent
(folder / "python-chats.jsonl").write_text("".join(line for index, line in enumerate(lines) if index % 10))
(folder / "python-chats-validation.jsonl").write_text("".join(lines[::10]))
