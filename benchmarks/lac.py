"""Baidu's LAC, which segments and tags Chinese, against Paddle's predictors.

The trained models come from the LAC package, which is never imported. A call goes from ids and
lengths to tags, as NumPy arrays on both sides.
"""

# ruff: noqa: RUF001  (Chinese has its own punctuation)
import contextlib
import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

from benchmarks.agreement import check_close
from benchmarks.harness import interleave, start_worker
from benchmarks.paddles import THREADS, Paddle
from benchmarks.results import OURS, Detail, Row

PADDLES, ROUNDS = (1, 2, 3), 5
BATCHES = (1, 32, 256)
SENTENCES = [
    "今天下午三点，我们在北京大学图书馆门口见面。",
    "他昨天坐高铁从上海去了杭州。",
    "这家餐厅的菜味道不错，就是价格有点贵，周末还要排很长时间的队。",
    "请把窗户关上。",
    "长江是中国最长的河流，流经十一个省级行政区，最后在上海注入东海。",
    "李明在清华大学学习计算机科学，毕业以后想去深圳工作。",
    "明天会下雨吗？",
    "研究人员发现，每天坚持散步半个小时，可以明显改善老年人的睡眠质量，也有助于控制血压。",
    "南京市长江大桥于一九六八年建成通车。",
    "我的手机没电了，能借你的充电器用一下吗？",
    "春节期间，全国铁路预计发送旅客四亿人次。",
    "谢谢！",
    "王老师让同学们先把课文读两遍，再用自己的话说一说这个故事讲了什么。",
    "公司计划明年在成都和西安各开一家分店。",
    "小猫趴在阳台上晒太阳，一动也不动。",
    "由于连日大雾，机场取消了部分航班，许多旅客只好改乘火车，或者在附近的酒店住上一晚，等天气好转再出发。",
]


def model_folder(name: str) -> Path:
    """That of the model "lac", "seg" or "rank". The package must be installed."""
    return Path(str(importlib.metadata.distribution("LAC").locate_file(f"LAC/{name}_model")))


def vocabulary(file: Path) -> dict[str, int]:
    lines = (line.partition("\t") for line in file.read_text("utf-8").split("\n") if line)
    return {word: int(number) for number, _, word in lines}


def encoded(name: str, sentences: Sequence[str]) -> list[list[int]]:
    """The id of each character, for the model `name`."""
    ids = vocabulary(model_folder(name) / "conf" / "word.dic")
    return [[ids.get(character, ids["OOV"]) for character in text] for text in sentences]


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if not paddles:
        return
    model, sentences = str(model_folder("lac") / "model"), encoded("lac", SENTENCES)
    with contextlib.ExitStack() as stack:
        ours, peers, first = stack.enter_context(start_worker("jaxfluid_lac.py", model)), {}, []
        for paddle, threads, onednn in product(paddles.values(), THREADS, (False, True)):
            worker = stack.enter_context(paddle.start("paddle_lac.py", model, threads, int(onednn)))
            peers[paddle.at("oneDNN" if onednn else "predictor", threads)] = worker
        for count in BATCHES:
            batch = list(islice(cycle(sentences), count))
            work = f"LAC, {count} sentence{'s' * (count > 1)}, {sum(map(len, batch))} characters"
            seconds, found = ours("prepare", feeds=[batch])
            first.append(f"{count} at once {seconds:.1f} s")
            for peer, theirs in peers.items():
                check_close(f"{work}, tags of {peer}", found, theirs("prepare", feeds=[batch]), 0)
            calls = max(5, 200 // count)
            workers = {OURS: ours} | peers
            contenders = {name: partial(w, "infer", calls=calls) for name, w in workers.items()}
            yield Row.of(work, interleave(contenders, rounds))
    yield Detail("Compiling LAC", tuple(first))
