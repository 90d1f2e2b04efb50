"""Composable pipes, in place of `torchdata.datapipes`."""

from feedline.datapipes import iter as iter
from feedline.datapipes import map as map
from feedline.datapipes._items import DataChunk
from feedline.datapipes._registry import functional_datapipe
from feedline.datapipes.iter import IterDataPipe
from feedline.datapipes.map import MapDataPipe

__all__ = ["DataChunk", "IterDataPipe", "MapDataPipe", "functional_datapipe"]
