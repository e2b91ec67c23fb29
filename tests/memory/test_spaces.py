import pytest

from hailwire import PermissionDenied
from tests.support.calls import ask, found, save


async def test_a_key_erases_only_its_own_space(hailwire, mesh):
    ada = mesh.space("ada")
    bo = (await hailwire.connect_as(["*"], ["bo"])).space("bo")
    for each in (ada, bo):
        await save(each, "My locker is number 4417")

    with pytest.raises(PermissionDenied):
        await ask(bo.space("ada"), "SpaceService/EraseSpace", space="ada")
    await ask(bo, "SpaceService/EraseSpace", space="bo")

    assert await found(bo, "locker") == []
    assert await found(ada, "locker") == ["My locker is number 4417"]
