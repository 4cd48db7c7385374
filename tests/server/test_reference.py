"""The page at /docs is enough to submit a job."""

import html
import json
import re

from support.server import tar_of

from podlease.server.api.reference_fields import FIELDS


def named_in(schema):
    return set(re.findall(r'schemas/([^"]+)"', json.dumps(schema)))


def test_every_field_of_a_job_has_a_meaning_a_default_and_for_a_number_a_unit(api):
    schemas = api.http.get("/openapi.json").json()["components"]["schemas"]
    page = html.unescape(re.sub(r"</?code>", "`", api.http.get("/docs").text))
    names = {"JobRequest"}
    while more := {name for each in names for name in named_in(schemas[each])} - names:
        names |= more

    for name in (*names, "PlanRequest"):
        assert set(schemas[name]["properties"]) == set(FIELDS.get(name, ())), (
            "Describe it in reference_fields.py."
        )
        for key, field in schemas[name]["properties"].items():
            said = [field["description"], field["x-default"]]
            if any(
                form.get("type") in ("integer", "number") and "minimum" in form
                for form in field.get("anyOf", ())
            ):
                said.append(field["x-unit"])
            assert all(text and text in page for text in said), (name, key)
    assert "2700 for `small`" in schemas["JobRequest"]["properties"]["timeout"]["x-default"]


def test_the_examples_are_taken_as_they_stand(api):
    page = html.unescape(api.http.get("/docs").text)
    upload = api.http.post("/api/uploads", content=tar_of({"reviews.csv": b"text\nGood\n"})).json()["id"]

    bodies = [body.replace("UPLOAD_ID", upload) for body in re.findall(r"-d '([^']*)'", page)]
    jobs = [api.http.post("/api/jobs", content=body).json() for body in bodies]

    assert [job.get("engine", job) for job in jobs] == ["run", "batch"]
    assert f"API={api.url}/api\n" in page and 'href="/docs"' in api.http.get("/").text
    api.complete(1, {})
    paths = re.findall(r'\$API(/jobs/1[^\s"]*)', page)
    assert [api.http.get(f"/api{path}").status_code for path in paths] == [200] * 3
