"""A site's own job script, and its own MPI launcher."""

import subprocess

import pytest
from pbs_replay import PbsReplay

from gapfit.launcher.batch.base import RefusedError
from gapfit.launcher.pilots.launch import job_script
from gapfit.launcher.settings import Settings

EXTENDS = '{% extends "pbs.sh.j2" %}\n'


def launched(user, template, **settings):
    """The words with which the job script calls the MPI launcher."""
    path = user.folder / user.write("pbs.sh.j2", template)
    settings = Settings(system="pbs", template=str(path), **settings)
    script = job_script("pbs", settings, str(user.folder), 2, cores=4, end="-")
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize(
    "save", [str, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_a_site_extends_the_built_in_script_and_may_take_the_size_from_the_job(user, save):
    template = (
        EXTENDS
        + "{% block grant %}\n{{ super() }}\ngapfit_nodes=$((1 + {{ nodes }})) gapfit_cores=16\n{% endblock %}\n"
        + '{% block mpi %}\ngapfit_launcher+=(-d "$MPI4PY_LIBMPI")\n{% endblock %}\n'
    )
    words = launched(user, save(template), mpi_launcher=["echo", "aprun", "-N", "1"], mpi_library="libmpi.so.12")
    assert (words[:7], words[-2:]) == (["aprun", "-N", "1", "-d", "libmpi.so.12", "-n", "3"], ["16(x3)", "-"])


def test_a_site_may_write_the_whole_script(user):
    assert launched(user, "#!/bin/sh\necho {{ nodes }} {{ pilot }}\n")[0] == "2"


@pytest.mark.parametrize("system", ["slurm", "pbs", "torque", "gridengine"])
def test_no_text_of_the_users_starts_a_line_of_the_script(system):
    text = "x\n#PBS -h\r\n#SBATCH -H\n"
    settings = Settings(setup=text, mpi_launcher=[text], mpi_library=text)
    script = job_script(system, settings, f"/{text}", 1, seconds=60)
    assert "\r" not in script
    assert [line for line in script.splitlines() if line.startswith(("#PBS", "#SBATCH"))] == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (EXTENDS + "{% block setpu %}{% endblock %}", "site.j2:2: there is no block `setpu`: did you mean `setup`?"),
        (EXTENDS + "{% block mpi %}\n{{ node }}{% endblock %}", "site.j2:3: there is no variable `node`: did you mean"),
        (EXTENDS + "\nmodule load gcc\n", "site.j2:3: this line is in no block"),
        (EXTENDS + "{% block mpi %}\necho ${#list}\n{% endblock %}", "site.j2:3: not a valid Jinja template"),
        (EXTENDS + "{% block mpi %}\n{{ nodes + 'x' }}{% endblock %}", "site.j2:3: cannot fill in the template"),
        (EXTENDS + "{% block mpi %}\nif true\n{% endblock %}", "site.j2: the job script that it makes is not valid"),
        ('{% extends "pbs.j2" %}', "there is no template 'pbs.j2': extend \"pbs.sh.j2\""),
        ("#!/bin/bash\nmodule load gcc\n", "site.j2:1: this job script never starts the pilot"),
        (EXTENDS.encode("utf-16"), "site.j2:1: this is not UTF-8 text"),
    ],
)
def test_a_bad_template_is_explained_and_nothing_is_submitted(user, template, message):
    path = user.folder / user.write("site.j2", template)
    with pytest.raises(RefusedError) as caught:
        job_script("pbs", Settings(system="pbs", template=str(path)), "/w", 1, seconds=60)
    assert message in str(caught.value)


def test_the_template_is_found_beside_the_settings_and_checked_before_anything_is_changed(user):
    PbsReplay(user)
    user.write("etc/gapfit.toml", '[batch]\nsystem = "pbs"\nbudget_node_hours = 1\ntemplate = "site.j2"\n')
    run = ("run", user.commands(["true"]), "--config", "etc/gapfit.toml")
    assert "etc/gapfit.toml:4: there is no file etc/site.j2" in user(*run, code=2).stderr
    user.write("etc/site.j2", EXTENDS + "module load gcc\n")
    assert "etc/site.j2:2: this line is in no block" in user(*run, code=2).stderr
    assert not (user.folder / ".gapfit").exists()
