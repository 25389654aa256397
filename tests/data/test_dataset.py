from collections import Counter

from moerl.data.dataset import Dataset, StoredSequence, Stream


def test_each_epoch_is_a_new_order_and_any_position_can_be_resumed():
    whole = [Stream(list(range(10)), seed=0)[position] for position in range(30)]
    assert all(sorted(whole[start : start + 10]) == list(range(10)) for start in (0, 10, 20))
    assert whole[:10] != whole[10:20]
    for start in (0, 7, 10):
        resumed = Stream(list(range(10)), seed=0)
        assert [resumed[position] for position in range(start, 30)] == whole[start:]
    assert [Stream(list(range(10)), seed=1)[position] for position in range(30)] != whole


def test_a_mixture_keeps_its_shares_in_every_batch_and_skips_nothing(tmp_path):
    sizes, weights = {"a": 50, "b": 3, "c": 20}, [0.5, 0.3, 0.2]
    sources = [StoredSequence.write(tmp_path / name, ((name, n) for n in range(size))) for name, size in sizes.items()]
    dataset = Dataset.load(Dataset(sources, {}, weights).save(tmp_path / "dataset"))
    stream = dataset.stream(0)
    drawn = [stream[position] for position in range(100)]
    assert Counter(drawn) == {(name, n): 10 if name == "b" else 1 for name, size in sizes.items() for n in range(size)}
    for start in range(90):
        counts = Counter(name for name, _ in drawn[start : start + 10])
        assert all(abs(counts[name] - 10 * weight) <= 1 for name, weight in zip(sizes, weights, strict=True))
    assert dataset.stream(0)[77] == drawn[77]
    joined = Dataset(sources, {}).stream(0)
    assert sorted(joined[position] for position in range(73)) == sorted(set(drawn))
