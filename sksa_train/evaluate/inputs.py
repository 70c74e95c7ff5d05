"""What an evaluation is asked for, checked, and the texts that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from sksa_train.data.builtin import BUILTIN, prepare_builtin
from sksa_train.data.corpus import Corpus
from sksa_train.data.dataset import Dataset
from sksa_train.data.tokenizer import Encoder, load_tokenizer, vocabulary_hash
from sksa_train.errors import UserError
from sksa_train.evaluate.retrieval import TASKS, Asker, Quiz, quizzes
from sksa_train.evaluate.texts import longest_length, stretches, targets
from sksa_train.hf.carried.tokenizer import check_fits
from sksa_train.hf.sources import Source
from sksa_train.train.startup.corpus_checks import content_hashes

_POSITION_BINS = 16


@dataclass(frozen=True)
class Settings:
    """The options of `sksa-train eval`."""

    source: str
    output: Path
    data: Sequence[str] = (BUILTIN[1],)
    seq_len: int | None = None
    samples: int = 8
    baseline: str | None = None
    budgets: Sequence[int] = ()
    retrieval: bool = True
    retrieval_lengths: Sequence[int] = ()
    depths: int = 5
    trials: int = 2
    tokenizer: str | None = None
    dtype: str = "auto"
    speed: bool = True
    chat: bool | None = None


def _check_shared(tokenizer: Any, baselines: str) -> None:
    """Both models read the same ids, which would be noise to one that spells them otherwise."""
    other = load_tokenizer(baselines)
    size = min(tokenizer.vocab_size, other.vocab_size)
    if vocabulary_hash(tokenizer, size) != vocabulary_hash(other, size):
        raise UserError("--baseline has another tokenizer than the model, so their perplexities cannot be compared")


class Texts:
    """All that the variants read. Making it first finds any mistake before the work starts."""

    def __init__(self, settings: Settings, source: Source, baseline: Source | None, scratch: Path) -> None:
        vocab_size, longest = source.config.vocab_size, source.config.max_position_embeddings
        name, builtin = settings.tokenizer or source.tokenizer, set(settings.data) & set(BUILTIN)
        if not name and (builtin or settings.retrieval):
            raise UserError("the model has no tokenizer; give --tokenizer, or prepared --data and --no-retrieval")
        tokenizer = load_tokenizer(name) if name else None
        if tokenizer:
            check_fits(tokenizer, vocab_size)
        if tokenizer and baseline and baseline.tokenizer:
            _check_shared(tokenizer, baseline.tokenizer)
        corpora: dict[str, Corpus] = {}
        for text in dict.fromkeys(settings.data):
            if text in builtin:
                prepare_builtin(text, tokenizer, scratch / text)
            data = Dataset(str(scratch / text) if text in builtin else text)
            data.check(vocab_size, tokenizer=tokenizer)
            corpora |= {corpus.prefix if data.is_list else text: corpus for corpus in data.shares}
        if dist.is_initialized():  # as in every `eval`, whose ranks share the reading
            content_hashes((x for text, x in corpora.items() if text not in builtin), vocab_size, known={})
        read = partial(stretches, vocab_size=vocab_size, opening=Encoder(tokenizer).opening if tokenizer else ())

        self.seq_len = settings.seq_len or max(
            2, min(longest_length([x], settings.samples, longest) for x in corpora.values())
        )
        if (asked := max((self.seq_len, *settings.retrieval_lengths))) > longest:
            raise UserError(f"a length of {asked} is past the model's max_position_embeddings ({longest})")
        self.samples = {text: read(x, self.seq_len, settings.samples) for text, x in corpora.items()}
        self.targets = {text: targets(x, self.seq_len, settings.samples) for text, x in corpora.items()}
        self.edges = np.unique(np.arange(_POSITION_BINS + 1) * (self.seq_len - 1) // _POSITION_BINS)

        self.grid: dict[str, Any] | None = None
        self.quizzes: dict[str, list[Quiz]] = {}  # Their questions run over lengths, trials and depths.
        if settings.retrieval:
            lengths = sorted(set(settings.retrieval_lengths or (self.seq_len // 2, self.seq_len)))
            depths = ((np.arange(settings.depths) + 0.5) / settings.depths).tolist()
            asker, first = Asker(tokenizer, settings.chat), next(iter(corpora.values()))
            self.grid = {"lengths": lengths, "depths": depths, "trials": settings.trials, "chat": asker.is_chat}
            hay = {n: read(first, n, settings.trials) for n in lengths}
            for task in TASKS:
                self.quizzes[task] = [
                    quiz
                    for n, trial in product(lengths, range(settings.trials))
                    for quiz in quizzes(asker, hay[n][trial % len(hay[n])], depths, task, [n, trial])
                ]
