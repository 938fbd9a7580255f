"""An eval as JUnit XML. Only a verdict can fail a build: a healthy bundle misses some cases."""

import re
from pathlib import Path
from xml.etree import ElementTree

from pinfold import files
from pinfold.errors import ServiceError
from pinfold.records.evals import Eval

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write(record: Eval, path: Path) -> None:
    suite = ElementTree.Element("testsuite", name=f"pinfold eval {record.flow}")

    def add(name: str, tag: str | None, text: str) -> None:
        name, text = _NOT_XML.sub("?", name), _NOT_XML.sub("?", text)
        case = ElementTree.SubElement(suite, "testcase", classname=record.flow, name=name)
        if tag:
            ElementTree.SubElement(case, tag, message=text)
        else:
            ElementTree.SubElement(case, "system-out").text = text

    outage = record.exit_status == ServiceError.exit_status
    problem = None if record.verdict == "pass" else "error" if outage else "failure"
    add("verdict", problem, f"{record.verdict}: {record.meaning}")
    for criterion in record.criteria:
        # One that an outage or another's fail cut short has shown nothing either way.
        unmet = criterion.verdict == record.verdict and not outage
        state = None if criterion.verdict == "pass" else "failure" if unmet else "skipped"
        add(f"criterion {criterion.name}", state, f"{criterion.verdict}: {criterion.meaning}")
    for each in record.cases:
        missed = "failure" if each.reasons and record.verdict == "fail" else None
        add(f"case {each.id}", missed, "; ".join(each.reasons) or "passed")
    for name in record.unfilled:
        add(f"case {name}", "skipped", "unfilled")
    counts = {"tests": ".", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for attribute, tag in counts.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    with files.atomic_write(path) as draft:
        ElementTree.ElementTree(root).write(draft, encoding="utf-8", xml_declaration=True)
