"""Made-up reviews of uneven length, in place of a data set."""

_THINGS = ["The film", "This small and rather old hotel", "Dinner", "Her second novel, a story of three sisters,"]
_VERDICTS = [
    ("was dull.", 0),
    ("was a joy from start to end.", 1),
    ("left me cold and tired.", 0),
    ("is superb.", 1),
]

REVIEWS = [
    {"thing": thing, "verdict": verdict, "text": f"{thing} {verdict}", "label": label}
    for thing in _THINGS
    for verdict, label in _VERDICTS
]
