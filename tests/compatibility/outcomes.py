"""Prints each test's outcome in a JUnit report, and then the totals."""

import sys
from collections import Counter
from xml.etree import ElementTree


def get_outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return next((tag for tag in ("error", "failure", "skipped") if tag in tags), "passed")


report = ElementTree.parse(sys.argv[1])
outcomes = sorted((case.get("name", ""), get_outcome(case)) for case in report.iter("testcase"))
for name, result in outcomes:
    print(name, result)
totals = Counter(result for _, result in outcomes)
print(", ".join(f"{count} {result}" for result, count in totals.most_common()))
sys.exit(0 if totals["passed"] else "no test passed")
