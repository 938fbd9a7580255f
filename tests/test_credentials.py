import json

import pytest

from pinfold import credentials

# The credential is between « and ».
CREDENTIALS = [
    "could not reach postgresql://app:«hunter2»@db/x: refused",
    "postgresql+asyncpg://app:«p%40ss%2Fword»@db:5432/x",
    "mysql://app:«p@ss#w?rd»@db/x",
    "redis://:«12345»@cache",
    "mongodb://me@corp.example:«s3cret!»@a:1,b:2/x",
    "postgres://u:«s3cret»@db,bob@example.com",
    r"postgres:\/\/app:«hunter2»@db\/x",
    "?next=postgresql%3A%2F%2Fapp%3A«hunter2»%40db%2Fx",
    "lib @ git+https://«ghp_abcdefghijklmnopqrst»@git.example/a/b@v1",
    "git+https://«0123456789abcdef0123»:x-oauth-basic@git.example/a",
    "git+https://oauth2:«glpat-abc123»@git.example/a",
    "host=db user=app password=«hunter2» dbname=x",
    "password='«two words»' host=db",
    "failed (host=db password=«hunter2»).",
    "Driver={ODBC Driver 18};Server=db;UID=app;PWD=«{a;b}}c}»;Encrypt=yes",
    'Data Source=db; User Id=app; Password="«a;b»";',
    "Server = db; Password = «hunter2»;",
    "AccountName=a;AccountKey=«abc+/def==»;EndpointSuffix=x",
    "jdbc:postgresql://db/x?user=app&password=«hunter2»&ssl=true",
    "jdbc:sqlserver://db:1433;user=a@b;password=«hunter2»",
    "jdbc:oracle:thin:app/«hunter2»@db:1521:x",
    "app:«hunter2»@tcp(db:3306)/x",
    "https://b.example/k?X-Amz-Expires=60&X-Amz-Signature=«0a1b2c»&X-Amz-Security-Token=«Fw%2B»",
    "https://b.example/k?sv=2022&amp;sig=«a1B2c3D4%3D»",
    "(https://b.example/k?api_key=«abcdef»)",
]
ORDINARY = [
    "ssh://git@git.example/a and https://jane.doe@git.example/a",
    "http://shop.example:8080/@jane?mail=a@b.example",
    "http://shop.example:8080,bob@example.com",
    "['http://a.example:80','me@example.com']",
    "http://shop.example,12:30,bob@example.com",
    "docker://alpine:3.18@sha256:0a1b and abfss://container0123456789@account.example",
    "I typed password=hunter2 and it did not work",
    "connect(host=host, password=pw)\nconnect(\n    password=pw,\n    user=user,\n)",
    "SELECT 1 FROM t WHERE user = ? AND password = hash",
    "SELECT id FROM users WHERE username=? AND password=crypt(x)",
    "UPDATE users SET password=:pw WHERE username=:name",
    "UPDATE users SET username=?,seen=1 , password=? WHERE user=$1",
    "https://a.example/?signature=required&token=2&key=colour&page_token=a1b2c3d4e5",
    '{"a":"host=db password=","b":"c"};',
    *(
        f"postgresql://app:{each}@db/x"
        for each in ("${DB_PASS}", "${P:?}", "$PW", "{password}", "%s", "****", "<password>")
    ),
    "postgresql://user:password@host and postgresql://app:[DB_PASS]@db",
    "host=db password={{ params.password }}",
]


@pytest.mark.parametrize("marked", CREDENTIALS)
def test_a_credential_is_redacted_and_nothing_around_it(marked):
    parts = marked.replace("»", "«").split("«")
    text, right = "".join(parts), "[REDACTED]".join(parts[::2])
    assert credentials.redact(text) == right
    assert credentials.redact(right) == right
    assert json.loads(credentials.redact(json.dumps([text, "next"]))) == [right, "next"]
    assert credentials.find_in_source(text)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_and_placeholders_are_left_alone(text):
    assert credentials.redact(text) == text
    assert credentials.redact(json.dumps(text)) == json.dumps(text)


@pytest.mark.parametrize(
    "source",
    [
        'f"postgresql://{user}:{pw2}@db"',
        """f"postgresql://app:{os.environ['PW']}@db\"""",
        'f"host=db password={quote(pw)}"',
        '"Server=db;Pwd="+pw+";"',
        "postgresql://postgres:postgres@localhost",
        "user = request.user; password = request.form",
        "https://a.example/?api_key=YOUR_OWN_KEY",
    ],
)
def test_an_expression_or_a_well_known_default_is_no_credential_in_source(source):
    assert credentials.find_in_source(source) == []


@pytest.mark.parametrize("unit", ["ab://a:", "ab://a:@", "a:", "?sig=", " pwd=", "%3A%2F%2F", "my"])
def test_a_long_repetitive_text_is_scanned_to_its_end(unit):
    """A quadratic pattern would take hours."""
    text = "@ %40 ?secret=" + unit * (100_000 // len(unit)) + "\npg://app:hunter2@db"
    assert credentials.redact(text).endswith("\npg://app:[REDACTED]@db")
