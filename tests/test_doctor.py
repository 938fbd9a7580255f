from harness import services


def checks(report):
    return {each["subject"]: (each["state"], each["detail"]) for each in report["checks"]}


def test_a_sound_project_passes_and_no_model_is_called(project, endpoint):
    report = project.json("doctor")
    found = checks(report)
    assert report["ok"]
    for subject in "git", "dvc", "bundle", "store", "prefect", "packages", "model default":
        assert found[subject][0] == "ok", found[subject]
    assert found["git"][1] == f"at {project.git('rev-parse', 'HEAD')[:12]}"
    assert not endpoint.requests


def test_every_fault_is_reported_at_once(project, endpoint, tmp_path):
    project.point_at(endpoint, api_key_env="ACME_KEY")
    project.append("requirements.lock", "absent==1\n")
    project.use(services.Bucket("absent", services.s3(), None))
    project.edit("dvc.yaml", "    metrics:", "    metrix:")
    (tmp_path / "file").touch()
    report = project.json("doctor", status=2, env={"PINFOLD_CACHE": tmp_path / "file"})
    found = checks(report)
    assert not report["ok"]
    for subject, state, words in [
        ("dvc", "failed", "DVC cannot read the pipeline"),
        ("store", "failed", 'the bucket "absent" does not exist'),
        ("packages", "warning", "absent is not installed"),
        ("cache", "failed", str(tmp_path / "file")),
        ("model default", "failed", "ACME_KEY"),
    ]:
        assert found[subject][0] == state
        assert words in found[subject][1]


def test_a_store_that_dvc_gc_would_empty_fails(project, bucket):
    report = project.use(bucket).json("doctor", status=2, env={"PINFOLD_STORE": bucket.url})
    assert "the DVC remote is the store itself" in checks(report)["dvc"][1]
