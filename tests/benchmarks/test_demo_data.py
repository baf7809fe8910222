import time

from segrepro.catalog.catalog import Catalog
from segrepro.readers import demo
from segrepro.readers.dataset import open_dataset


def test_every_demo_scene_is_made_with_its_hha_in_two_seconds(benchmark):
    dataset = open_dataset(Catalog().dataset("demo"), None)
    splits = [dataset.split(name, "rgb+hha") for name in dataset.split_names]
    seconds = []

    def generate():
        demo._scene.cache_clear()
        demo._scene_hha.cache_clear()
        start = time.thread_time()
        for split in splits:
            for index in range(len(split)):
                split.image(index)
        seconds.append(time.thread_time() - start)

    benchmark.pedantic(generate, rounds=3)
    assert min(seconds) < 2
