"""What worker processes set up for themselves, the user's process does not see."""

import torch
from helpers import run_script
from torch.utils.data._utils.collate import default_collate_fn_map

from feedline.data import DataLoader


def test_only_workers_change_torchs_table_of_collators():
    before = dict(default_collate_fn_map)

    def changed(batch):
        return default_collate_fn_map[torch.Tensor] is not before[torch.Tensor]

    assert list(DataLoader([0], collate_fn=changed, num_workers=1, executor="processes")) == [True]
    assert list(DataLoader([0], collate_fn=changed, num_workers=1, executor="threads")) == [False]
    assert default_collate_fn_map == before


def test_importing_allocates_no_large_block(tmp_path):
    script = """
        import tracemalloc
        import numpy
        tracemalloc.start()
        from feedline.core.memory import buffers
        print(tracemalloc.get_traced_memory()[1] >> 24)
        buffers.BufferPool(spare=1)
        print(tracemalloc.get_traced_memory()[1] >> 24)
    """
    assert run_script(tmp_path, script).split() == ["0", "1"]
