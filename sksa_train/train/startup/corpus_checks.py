"""What a launch finds out about its corpora by reading them. The ranks share the reading, and a run does it once."""

from collections.abc import Iterable, Mapping
from itertools import islice

import torch.distributed as dist
import xxhash

from sksa_train.data.contents import blocks_of, content_hash, survey
from sksa_train.data.corpus import Corpus
from sksa_train.data.examples import Cutting
from sksa_train.errors import UserError
from sksa_train.parallel.mesh import from_all_ranks
from sksa_train.parallel.rank_zero import on_every_rank, say
from sksa_train.train.batches import Batches
from sksa_train.train.planning.job import Job
from sksa_train.train.planning.learning import check_can_learn

_WORTH_A_LINE = 2**30  # bytes


def checked_contents(job: Job, batches: Batches) -> dict[str, str]:
    """Each corpus's hash, by the stamp of its files. Those that the run's checkpoint knows are not read again."""
    known = job.kept.checkpoint.state.get("contents", {}) if job.kept.checkpoint else {}
    named = (corpus for data in batches.corpora.values() for corpus in data.shares)
    return content_hashes(named, job.final_config.vocab_size, known)


def content_hashes(named: Iterable[Corpus], vocab_size: int, known: Mapping[str, str]) -> dict[str, str]:
    """By stamp. Called by every rank, and all of them refuse a corpus that is damaged."""
    corpora = {corpus.stamp: corpus for corpus in named}
    unread = [corpus for stamp, corpus in corpora.items() if stamp not in known]
    blocks = [(corpus, *block) for corpus in unread for block in blocks_of(corpus)]
    if (size := sum(file.size for corpus in unread for file in corpus.files)) > _WORTH_A_LINE:
        say(f"reading {size / 2**30:,.1f} GiB of data once, to check it")

    # Nodes may each have a copy at the same path, so only ranks that have the same files to read share them.
    seen = from_all_ranks(xxhash.xxh3_64_hexdigest(" ".join([*corpora, *(x.stamp for x in unread)]).encode()))
    peers = [rank for rank, files in enumerate(seen) if files == seen[dist.get_rank()]]
    mine = blocks[peers.index(dist.get_rank()) :: len(peers)]
    shares = from_all_ranks(on_every_rank(lambda: [survey(*block) for block in mine]))
    findings = (shares[peers[n % len(peers)]][n // len(peers)] for n in range(len(blocks)))

    def hash_of(corpus: Corpus) -> str:
        return content_hash(corpus, list(islice(findings, len(blocks_of(corpus)))), vocab_size)

    own = on_every_rank(lambda: {stamp: known.get(stamp) or hash_of(corpus) for stamp, corpus in corpora.items()})
    copies = [copy for copy in from_all_ranks(own if dist.get_rank() == peers[0] else None) if copy]
    if len({frozenset(copy.values()) for copy in copies}) > 1:
        raise UserError("data: the nodes' copies of it differ; copy it again, or use a shared file system")
    return {stamp: found for copy in copies for stamp, found in copy.items()}


def check_documents(job: Job, batches: Batches) -> None:
    """Long samples teach nothing of what needs length, if every document in them is short. Short ones may lose all."""
    corpora = [corpus for name in job.recipe.data.train for corpus in batches.corpora[name].shares]
    for length in {stage.seq_len for stage in job.stages if stage.spec.losses.lm}:
        for corpus in corpora:
            if corpus.has_examples and not Cutting.of(corpus, length).target_share:
                raise UserError(f"data.train: every answer of {corpus.prefix} lies past seq_len {length:,}; raise that")
    if job.recipe.data.mask_documents:
        longest = max(corpus.longest for corpus in corpora)
        where = f"the longest document of data.train has {longest} tokens, so"
        for stage in job.stages:
            if stage.last_step > job.kept.step:
                check_can_learn(stage.spec, stage.config, stage.trained, longest, where)
