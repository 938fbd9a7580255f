import pytest

from pinfold.bundles.project import Project, store_address
from pinfold.errors import UsageError


def configured(root, config=""):
    (root / ".dvc").mkdir()
    (root / ".dvc/config").write_text(config)
    (root / "dvc.yaml").touch()
    return Project(root)


def remote(url, more=""):
    return f"[core]\nremote = r\n['remote \"r\"']\nurl = {url}\n{more}"


def test_the_store_is_in_the_project_where_there_is_no_remote(tmp_path):
    assert store_address(configured(tmp_path)).url == f"{tmp_path}/.pinfold/store"


def test_a_relative_remote_is_found_as_dvc_finds_it(tmp_path):
    assert store_address(configured(tmp_path, remote("../r"))).url == f"{tmp_path}/r/pinfold"


def test_the_store_is_reached_with_the_remotes_endpoint_region_and_profile(
    tmp_path, bucket, monkeypatch
):
    credentials = tmp_path / "credentials"
    credentials.write_text("[team]\naws_access_key_id = team-id\naws_secret_access_key = team\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    options = f"endpointurl = {bucket.endpoint_url}\nregion = eu-west-3\nprofile = team\n"
    backend = store_address(configured(tmp_path, remote("s3://team/dvc/", options))).backend()

    class Sent(Exception):
        pass

    def stop(request, **_):
        raise Sent(request.url, request.headers["Authorization"].decode())

    backend._s3.meta.events.register("before-send", stop)
    with pytest.raises(Sent) as sent:
        backend.size("key")
    url, signature = sent.value.args
    assert url == f"{bucket.endpoint_url}/team/dvc/pinfold/key"
    assert "Credential=team-id/" in signature
    assert "/eu-west-3/s3/" in signature


def test_the_variable_moves_the_store_and_keeps_the_remotes_options(tmp_path, monkeypatch):
    project = configured(tmp_path, remote("s3://team", "region = eu-west-3\n"))
    monkeypatch.setenv("PINFOLD_STORE", "s3://other/runs/")
    address = store_address(project)
    assert (address.url, address.options["region"]) == ("s3://other/runs", "eu-west-3")
    monkeypatch.setenv("PINFOLD_STORE", "here")
    monkeypatch.chdir(tmp_path)
    assert store_address(None).url == f"{tmp_path}/here"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[core]\nremote = r\n", 'the default remote "r" is not defined'),
        ("[core]\nremot = r\n", ".dvc/config: "),
        (remote("gs://team"), "gs://team/pinfold cannot hold a store; set PINFOLD_STORE"),
        (remote("s3://team", "profile = nobody\n"), r"\(nobody\) could not be found"),
    ],
)
def test_a_remote_that_cannot_be_used_is_the_users_to_mend(tmp_path, config, message):
    with pytest.raises(UsageError, match=message):
        store_address(configured(tmp_path, config)).backend()


def test_the_project_is_found_from_a_folder_inside_it(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(UsageError, match="pinfold init DIR"):
        Project.find(tmp_path / "a")
    assert configured(tmp_path) == Project.find(tmp_path / "a")
