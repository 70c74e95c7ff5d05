import pytest

from sksa_train.errors import UserError
from sksa_train.parallel.mesh import join_job
from sksa_train.parallel.probe import probe_collectives
from sksa_train.train.sizing.silent_mesh import silent_mesh


def test_a_group_that_delivers_nothing_is_named():
    join_job()
    with silent_mesh(1, 2, device="cpu") as (mesh, _), pytest.raises(UserError, match=r"all-reduce over cp gave wrong"):
        probe_collectives(mesh)
