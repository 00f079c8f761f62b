import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapfit.payload.each import filler
from gapfit.payload.errors import InputError
from gapfit.payload.reader import read_payloads

CELLS = st.lists(st.sampled_from([*"'\"\\$`;&|<>(){}[]*?!#~ \n\taé%-", "$(echo no)", "$HOME", "{x}", "${x}"])).map(
    "".join
)
# Each prints the cell between < and >.
TEMPLATES = [
    "printf '<%s>' {x}",
    "printf %s '<{x}>'",
    'printf %s "<{x}>"',
    "printf %s $'<{x}>'",
    "printf %s \"$(printf '<%s>' {x})\"",
    'printf %s "$(printf %s "<{x}>")"',
    'e=; printf %s "<$e{x}>"',
    'v={x}; printf %s "<$v>" # it\'s {x}',
    "(printf %s \\<{x}\\>)",
    "cat >/dev/null <<'END'\nit's \"\nEND\nprintf '<%s>' {x}",
    ': $(( (1 + 2) << 1 )) `echo \\"` "${#}" $#; printf \'<%s>\' {x}',
    "echo | awk '{print}' >/dev/null; case a in a) printf '<%s>' {x};; esac",
    "case a in a)# don't\nprintf '<%s>' {x};; esac",
    "v=$(:)#'{x}'; printf '<%s>' \"${v:1}\"",
    "f() { printf '<%s>' {x}; }; f",
]


@given(st.sampled_from(TEMPLATES), CELLS)
def test_a_cell_stays_text_in_real_bash(template, cell):
    command = filler({"command": template}, {"x"})({"x": cell})["command"]
    assert subprocess.run(["bash", "--norc", "-c", command], capture_output=True, text=True).stdout == f"<{cell}>"


@pytest.mark.parametrize(
    "template",
    ["echo `echo {x}`", "echo $(({x} + 1))", "(( {x} ))", "echo $[{x}]", "cat <<E\n{x}\nE", "cat <<-'E'\n\t{x}\n\tE",
     "echo ${y:{x}}", "[[ {x} -gt 1 ]]", "a[{x}]=1", 'echo "$(case a in a) echo {x};; esac)"',
     "echo $(( $(echo {x}) ))", "echo >& {x}", 'echo 1>&"a {x}"', "[[ a =~ [[:alpha:]] && {x} -gt 1 ]]",
     "a=([{x}]=1)", "let n={x}+1", ":; declare -i n={x}", "[[ -v {x} ]]"],
)  # fmt: skip
def test_a_place_where_a_cell_cannot_stay_text_is_refused(template):
    with pytest.raises(InputError, match="could become shell code"):
        filler({"command": template}, {"x"})


def test_only_known_columns_are_replaced():
    fields = {"command": "echo ${x} {y} {x}", "name": "${x}-{x}-{y}", "env": {"A": "{x}"}, "wrapper": ["{x}"]}
    assert filler(fields, {"x"})({"x": "a b"}) == {
        "command": "echo ${x} {y} 'a b'",
        "name": "${x}-a b-{y}",
        "env": {"A": "a b"},
        "wrapper": ["a b"],
    }


@pytest.fixture
def expand(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    path = user.payloads({"command": ["run", "{id}", "{sample_name}"]})
    return lambda table: [payload.command[1:] for payload in read_payloads(path, {}, user.write("t.csv", table))]


@pytest.mark.parametrize(
    "table",
    [
        'id,sample_name\n007,"é, b"\n1.50,c\n',
        "\ufeffid;sample_name\r\n007;é, b\r\n1.50;c\r\n",
        "ID\t Sample Name \tunused\n007\té, b\tx\n\t\t\n1.50\tc\n",
        'Samples, 2026\n\nid, sample_name,\n007, "é, b",\n\n1.50, c,',
    ],
)
def test_tables_as_people_save_them(expand, table):
    assert expand(table) == [["007", "é, b"], ["1.50", "c"]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a,b\n1,2\n", "t.csv:1: no column of this table is used"),
        ("id,sample_name\n1,a\n2,a,b\n", "t.csv:3: 3 cells under a header of 2"),
        ("id,sample_name\n1\n", "t.csv:2: 1 cell"),
        ("id,id,sample_name\n1,2,3\n", "two columns could be {id}"),
        ('id,sample_name\n1,"a\n', "not valid CSV"),
        ("id,sample_name\n", "no rows"),
        ("id,sample_nmae\n1,a", "use {sample_name}, but the column is `sample_nmae`"),
    ],
)
def test_an_ambiguous_table_is_refused(expand, table, message):
    with pytest.raises(InputError) as caught:
        expand(table)
    assert message in str(caught.value)


def test_spaces_in_a_cell_are_kept(expand):
    assert expand("id,sample_name\n 1, a \n") == [[" 1", " a "]]


def test_each_gives_every_combination_with_every_row(user):
    user.write("t.csv", "word,cores\nit's,1\n$(touch x),2\n")
    toml = '[[payload]]\nname = "{word}{n}"\ncommand = "echo {word} {n} $OMP_NUM_THREADS"\ncores = "{cores}"\n'
    user("run", user.write("a.toml", toml + "each = { n = [1, 2] }"), "--each", "t.csv", "--slots", 2)
    assert {name: user.stdout(row) for name, row in user.by_name().items()} == {
        "it's1": "it's 1 1\n",
        "it's2": "it's 2 1\n",
        "$(touch x)1": "$(touch x) 1 2\n",
        "$(touch x)2": "$(touch x) 2 2\n",
    }
