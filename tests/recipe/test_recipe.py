import json
import shutil
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sksa_train.errors import UserError
from sksa_train.recipe.loading import BUNDLED, apply_override, bundled_recipes, load_recipe
from sksa_train.train.planning.job import plan_job
from tests.train.jobs import train_here

SMOKE = (BUNDLED / "smoke.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("paralel.cp=2", "paralel is not a recipe key; did you mean `parallel`"),
        ("parallel.pp=2", "parallel.pp is not a recipe key; there is no pipeline parallelism"),
        ("lr=1e-4", r"lr is not a recipe key; did you mean `stages.\*.lr`"),
        ("cp=2", "did you mean `parallel.cp`"),
        ("budget=8", "did you mean `model.sksa.budget` or `model.dsa.budget`"),
        ("model.budget=8", "did you mean `model.sksa.budget` or `model.dsa.budget`"),
        ("data=data/books", "data is 'data/books'; it is a section, .* train, held_out"),
        ("parallel=", "parallel is empty; it is a section"),
        ("model.rope=1000", "model.rope is '1000'; it is a section, .* theta"),
        ("data.train=[a,b]", "give each a weight"),
        ("data.train={a:1}", "with a space after the colon"),
        ("seq_len=128k", "write a whole number in plain digits"),
        ("seq_len=16777224", "less than or equal to 16777216"),
        ("model.layers=S-KSA", "names the kind 'S-KSA'; use dense, sliding, recurrent, full"),
        ("stages.sparse.losses.k1=1", "stages.sparse.losses.k1 is not a recipe key"),
        ("model.sksa.budgit=8", "model.sksa.budgit is not a recipe key; did you mean `budget`"),
        ("stages.warmup.model.hiden_size=8", "stages.warmup.model.hiden_size is not .* `hidden_size`"),
        ("stages.warm.steps=1", "there is no `warm`; use one of dense, distill"),
        ("seq_len", "write key=value"),
        ("seq_len.x=1", "seq_len is not a section"),
        ("backend=cuda", "backend is 'cuda'; input should be 'auto', 'triton' or 'torch'"),
        ("stages.0.lr=fast", "stages.dense.lr is 'fast'; input should be a valid number"),
        ("stages.0.lr=nan", "stages.dense.lr is 'nan'"),
        ("batch_size=yes", "batch_size is true .as YAML also reads yes and on.; use a number"),
        ("model.vocab_size=null", "model.vocab_size is empty"),
        ("model.head_dim=7", "model.head_dim is 7; use an even size"),
        ("model.sksa.budget=30", "model.sksa.budget is 30; use a multiple of 4"),
        ("model.sksa.qk_source=backbone", "model.sksa.v_source is 'independent'; that needs qk_source"),
        ("model.sksa.local_window=4", "sksa.local_window is 4; below 8 an index key would depend on later tokens"),
        ("model.layers=[dense]*2", "model.layers has 2 entries for 3 layers"),
        ("model.layers=mla", "model.layers names the kind 'mla'; use dense, sliding, recurrent, full"),
        ("model.sksa.local_window=128", "stages.warmup: at seq_len 128 no query has two blocks"),
        ("stages.warmup.model.hidden_size=64", "stages.warmup: the `model` settings turn lm_head.weight from"),
        ("stages.dense.attention=sparse", "stages.dense.attention needs an sksa or dsa layer"),
        ("stages.warmup.train=[backbone]", "stages.warmup.train lists backbone, which no loss reaches"),
        ("stages.sparse.train=[backbone]", "stages.sparse.losses.kl trains only the indexer"),
        ("stages.sparse.warmup=9", "stages.sparse: warmup . decay is 9, more than its 4 steps"),
        ("stages.warmup.steps=0 stages.sparse.losses.kl=0", "stages.sparse.attention is sparse, but .* never trained"),
        ("stages.*.name=a", "stages.a appears twice"),
        ("stages.*.steps=0", "every stage has `steps: 0`"),
        ("seq_len=100", r"seq_len is 100; use a multiple of model.summary.chunk_size \(8\)"),
        ("data.skip=[[0,999999999999999999]]", "data.skip holds .* samples are numbered up to 1,000,000,000,000"),
        ("parallel.cp=2", "parallel.tp x parallel.cp is 1 x 2, .* launch a multiple of 2"),
        ("micro_batch_size=4", "batch_size is 2 in stage dense, .* use a multiple of 4"),
        ("data.train=nowhere/books", "data.train: .*nowhere/books.* `sksa-train prepare`"),
        ("tokenizer=null", "data.train is built-in text, which needs a `tokenizer`"),
        ("model.vocab_size=200", "tokenizer has 257 tokens but model.vocab_size is 200"),
        ("init=/", "init: / is not a run, a checkpoint or a folder with a config.json"),
    ],
)
def test_a_mistake_is_named_before_any_work(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message) as error:
        train_here("smoke", f"output_dir={tmp_path / 'run'}", *overrides.split())
    assert "\n" not in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "world_size", "message"),
    [
        (["parallel.tp=4"], 4, r"parallel.tp is 4, which does not divide model.num_key_value_heads \(2\)"),
        ([], 4, "4 data-parallel rank.* or raise parallel.cp"),
    ],
)
def test_a_layout_that_does_not_fit(overrides, world_size, message):
    with pytest.raises(UserError, match=message):
        plan_job(load_recipe("smoke", overrides)).data_parallel_size(world_size)


@pytest.mark.parametrize(
    "content",
    [
        SMOKE.replace("\n", "\r\n").encode("utf-8-sig"),
        SMOKE.encode("utf-16"),
        SMOKE.replace("1.0e-2", "1e-2").rstrip().encode(),
        b"extends: smoke",
        f"extends:\n{SMOKE}".encode(),
    ],
    ids=["windows", "utf-16", "1e-2", "extends", "extends nothing"],
)
def test_other_spellings_of_the_same_recipe(content, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert load_recipe(str(tmp_path / "mine.yaml")) == load_recipe("smoke")


def test_a_recipe_changes_inherited_stages_by_name(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: smoke\nstages: {sparse: {steps: 9, losses: {kl: 2}}}")
    assert load_recipe(str(tmp_path / "mine.yaml")) == load_recipe(
        "smoke", ["stages.6.steps=9", "stages.6.losses.kl=2"]
    )


ALIAS_BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMOKE + "seq_len: 64\n", "line .* repeats the key `seq_len`"),
        ("seq_len: 8\n\tseed: 1", "line 2: not valid YAML.* indent with spaces"),
        ("model:\n  layers: [ksa]*3", "line 2: .* put quotes round a layer pattern"),
        ('output_dir: "C:\\Users"', "forward slashes"),
        ("seed:1\nseq_len: 8", "line 2: .* followed by a space"),
        ("seq_len: 8\nseed:1\nbatch_size: 2", "with a space after the colon"),
        ('{"text": "a"}\n{"text": "b"}', "goes to `sksa-train prepare`"),
        ("seed: 1\ndata:\n\xa0\xa0train: a", "line 3 has a no-break space"),
        ("seed:\xa01", "line 1 has a no-break space"),
        ("```yaml\nseed: 1\n```", "remove the Markdown fence"),
        ("extends: smoke\nstages: [{name: warm up, steps: 1, lr: 1}]", "use an ASCII letter and then"),
        ("extends: ~typo/mine.yaml", "no recipe at '~typo"),
        ("", "must hold `key: value` lines"),
        ("seed: 1", "is missing; add it"),
        ("extends: mine.yaml", "goes round in a circle"),
        ("extends: absent", "no recipe at 'absent'; name a YAML file or one of: .*smoke"),
        ("extends: smoke\nstages: {spars: {}}", "there is no `spars`; use one of dense"),
        ("a: !!python/name:print", "not valid YAML"),
        ("a: " + "[" * 9999, "nests deeper"),
        ("a: &a [[[[[[[[1]]]]]]], 1]\nb: [[[[[[[*a]]]]]]]", "nests deeper"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [[*a{n}]]\n" for n in range(80)), "nests deeper"),
        ("seed: !!bool x", "remove the tag"),
        ("seed: !!timestamp x", "remove the tag"),
        ("seed: !!int ''", "remove the tag"),
        ("a: &a [*a]", "more than 50000 values"),
        (ALIAS_BOMB, "more than 50000 values"),
        ("#" * 300_000, "too large for a recipe"),
        ("seed: caf\udce9", "save it as UTF-8"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_a_bad_file(content, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(content, errors="surrogateescape")
    with pytest.raises(UserError, match=message):
        load_recipe(str(tmp_path / "mine.yaml"))


def test_files_that_extend_each_other_many_times_over_are_refused_at_once(tmp_path):
    for n in range(12):
        (tmp_path / f"{n}.yaml").write_text(f"extends: [{f'{n + 1}.yaml, ' * 9}]" if n < 11 else "seed: 1")
    with pytest.raises(UserError, match=r"/0.yaml: `extends` reads more than 64 files"):
        load_recipe(str(tmp_path / "0.yaml"))


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_copy_of_a_bundled_recipe_works_anywhere(name, tmp_path):
    assert load_recipe(shutil.copy(BUNDLED / f"{name}.yaml", tmp_path)) == load_recipe(name)


def test_overrides_reach_stages_by_name_index_and_all():
    overrides = [
        "stages.*.lr=0.5",
        "stages.warmup.steps=9",
        "stages.0.steps=7",
        "output_dir=007",
        "data.train=2024-01-01",
    ]
    recipe = load_recipe("smoke", [*overrides, "wandb.name=a: b #1", "stop_after=010"])
    assert {stage.lr for stage in recipe.stages} == {0.5}
    assert [stage.steps for stage in recipe.stages] == [7, 2, 2, 2, 3, 9, 4]
    assert (recipe.output_dir, recipe.data.train, recipe.wandb.name) == ("007", {"2024-01-01": 1}, "a: b #1")
    assert recipe.stop_after == 10


def keys_in(tree, prefix=""):
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from keys_in(value, f"{prefix}{key}.")


ONE_STAGE = ["model.num_hidden_layers=1", "model.layers=sksa", "stages=[{name: a, steps: 2, lr: 1, losses: {kl: 1}}]"]


def every_key():
    job = plan_job(load_recipe("smoke", ONE_STAGE))
    stage, model = job.stages[-1].spec.model_dump(), {"model": asdict(job.final_config)}
    return [*keys_in(job.recipe.model_dump(exclude={"init"}) | model), *keys_in(stage, "stages.*.")]  # no hub look-ups


quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
ODD_VALUES = [
    "",
    "0",
    "-1",
    "3",
    "1e9",
    "9999",
    "0.5",
    "nan",
    "true",
    "x",
    "[]",
    "[0]",
    "[x]",
    "[[1]]",
    "{}",
    "{1: 2}",
]


@quick
@given(st.sampled_from(every_key()), st.sampled_from(ODD_VALUES))
def test_any_value_of_a_real_key_is_planned_or_refused_in_one_line(key, value):
    try:
        assert plan_job(load_recipe("smoke", [*ONE_STAGE, f"{key}={value}"])).last_step > 0
    except UserError as error:
        assert "\n" not in str(error) and len(str(error)) < 500


@quick
@given(
    st.lists(st.sampled_from(["stages", "model", "data", "train", "*", "0", "sparse", "lr", "layers", ""]), max_size=4),
    st.text("[]{}:,*&!-1e. a'\"~#", max_size=8),
)
def test_any_override_is_applied_or_refused_with_a_message(path, value):
    try:
        recipe = load_recipe("smoke", [f"{'.'.join(path)}={value}"])
    except UserError as error:
        assert str(error)
    else:
        assert recipe.stages


names = st.text("abc_", min_size=1, max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**17), 10**17) | st.text("a1 =:#*[]+.é'\"", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)


@quick
@given(st.lists(names, min_size=1, max_size=4), values)
@example(["a"], [{"layers": "[ksa]*3+[full]"}])
def test_an_override_written_as_json_sets_that_value_and_no_other(path, value):
    tree, expected = {"other": 1}, value
    apply_override(tree, f"{'.'.join(path)}={json.dumps(value, ensure_ascii=False)}")
    for key in reversed(path):
        expected = {key: expected}
    assert tree == {"other": 1} | expected


def test_a_home_folder_is_expanded():
    assert load_recipe("smoke", ["output_dir=~/run"]).output_dir == str(Path.home() / "run")


def test_the_schedule_rises_holds_and_falls():
    changes = "{name: only, steps: 10, lr: 1, warmup: 4, start_lr: 0.2, decay: 4, min_lr: 0.6}"
    (stage,) = plan_job(load_recipe("smoke", [f"stages=[{changes}]"])).stages
    assert [stage.lr(step) for step in range(1, 11)] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1, 1, 0.9, 0.8, 0.7])


def test_a_recipe_has_at_most_256_stages():
    stages = [{"name": f"s{n}", "steps": 1, "lr": 1} for n in range(257)]
    assert len(load_recipe("smoke", [f"stages={json.dumps(stages[1:])}"]).stages) == 256
    with pytest.raises(UserError, match="at most 256"):
        load_recipe("smoke", [f"stages={json.dumps(stages)}"])


DISTILL = "losses: {distill_logits: 1, distill_attention: 1}"


@pytest.mark.parametrize(
    ("model", "stage", "message"),
    [
        ("layers=dsa", DISTILL, "the student is its own teacher"),
        ("layers=sksa", DISTILL, "the student is its own teacher"),
        ("layers=dsa", "losses: {distill_logits: 1, kl: 1}", "own teacher, and the backbone weights would learn"),
        ("layers=dsa dsa.budget=128", "attention: sparse, losses: {distill_logits: 1, kl: 1}", "more than 128 tokens"),
        ("layers=ksa summary.window_chunks=15", DISTILL, "own teacher, .* more than 128 tokens"),
        ("layers=full", "train: [summary]", "no query reads a summary"),
        ("layers=cksa summary.group_size=14", "train: [pooling]", "no query reads a pooled group"),
        ("layers=cksa summary.group_size=14", "losses: {compress: 1}", "no query reads a pooled group"),
        ("layers=dsa dsa.sink_tokens=127 dsa.kl_on_sinks=false", "losses: {kl: 1}", "local window and sinks"),
        ("layers=dsa dsa.budget=1", "attention: sparse, losses: {lm: 1, kl: 1}", "no query selects two blocks"),
        ("moe.experts=2 moe.intermediate_size=8", "losses: {balance: 1}", "every token goes to every expert"),
        ("layers=dense", "warmup: 1", "its only update has the rate start_lr"),
        # One token or chunk less, and the sample's last query has something to learn from.
        ("layers=dsa dsa.budget=127", "attention: sparse, losses: {distill_logits: 1, kl: 1}", None),
        ("layers=ksa summary.window_chunks=14", DISTILL, None),
        ("layers=cksa summary.group_size=13", "train: [pooling], losses: {compress: 1}", None),
        ("layers=dsa dsa.sink_tokens=126 dsa.kl_on_sinks=false", "losses: {kl: 1}", None),
    ],
)
def test_a_stage_that_can_learn_nothing_is_refused(model, stage, message):
    overrides = [*(f"model.{key}" for key in model.split()), f"stages=[{{name: a, steps: 1, lr: 1, {stage}}}]"]
    with pytest.raises(UserError, match=f"stages.a: .*{message}") if message else nullcontext():
        plan_job(load_recipe("smoke", overrides))
