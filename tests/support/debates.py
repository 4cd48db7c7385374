"""Running the simulate engine against the stand-in model, in the test's own loop or as a program."""

import asyncio
import csv
import json
import os
import sys
from html.parser import HTMLParser

from support.standin_model import schema_of

from podlease.engines.runtime.contract import Environment
from podlease.engines.simulate.program.debate import simulate

PLAN = "The town plans free buses. Tax would rise by $90 a year."
CONFIG = {"goal": "Should buses be free?", "rounds": 3, "agents": 4, "random_seed": 1}


def is_turn(body):
    return "stance" in (schema_of(body) or {}).get("properties", {})


class Page(HTMLParser):
    """A report, as its elements and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [found[attribute] for _, found in self.elements if attribute in found]


class Workspace:
    """The folder that an engine starts in, with its output and checkpoint folders."""

    def __init__(self, folder, document=PLAN):
        self.folder = folder
        self.output, self.checkpoint = folder / "output", folder / "checkpoint"
        (folder / ".podlease").mkdir(parents=True)
        self.set_document(document)

    def set_document(self, text):
        (self.folder / ".podlease/document.txt").write_text(text, encoding="utf-8")

    def set_people(self, people):
        """Each is a name, or the fields in which a persona differs from a plain one."""
        plain = {"age": 40, "role": "Cook", "concern": "", "angle": ""}
        listed = [{"name": each} if isinstance(each, str) else each for each in people]
        panel = [plain | {"id": number} | each for number, each in enumerate(listed, 1)]
        (self.folder / ".podlease/personas.json").write_text(json.dumps(panel))

    async def run(self, model, **config):
        before = os.getcwd()  # noqa: PTH109
        os.chdir(self.folder)
        try:
            await simulate(CONFIG | config, Environment.read(model.environment(self.folder)))
        finally:
            os.chdir(before)

    async def start(self, model, **config):
        (self.folder / "config.json").write_text(json.dumps(CONFIG | config))
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "podlease.engines.simulate.program", "config.json"),
            cwd=self.folder,
            env=os.environ | model.environment(self.folder),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )

    def text(self, name):
        return (self.output / name).read_text(encoding="utf-8-sig")

    def json(self, name):
        return json.loads(self.text(name))

    def lines(self, name):
        return [json.loads(line) for line in self.text(name).splitlines()]

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def personas(self):
        return self.json("personas.json")

    @property
    def posts(self):
        return self.lines("posts.jsonl")

    @property
    def stances(self):
        return list(csv.DictReader(self.text("stances.csv").splitlines()))

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.checkpoint.glob("*"))
