"""`shardwright train`."""

import signal
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

from typer import Context, Exit, Option

from shardwright.cli import options, running
from shardwright.cli.config import Config
from shardwright.config import limits
from shardwright.config.layout import ranks_asked
from shardwright.config.request import Request
from shardwright.config.train import Settings
from shardwright.errors import ShardwrightError
from shardwright.runtime import paths
from shardwright.runtime.environment import DEFAULT_TIMEOUT, job_size
from shardwright.runtime.progress import Progress, size_text


def train(
    context: Context,
    model: options.Model,
    data: options.Data,
    out: Annotated[str | None, Option(help="The folder for the trained model.", callback=options.named)] = None,
    layout: options.Layout = Settings.layout,
    ranks: options.Ranks = None,
    length: options.Length = None,
    batch_size: Annotated[
        int | None, Option(help="Sequences a step, over all ranks. By default one a data rank.")
    ] = None,
    micro_batch_size: Annotated[
        int | None, Option(help="Sequences that a rank runs at once. By default all its share.")
    ] = None,
    steps: Annotated[
        int | None, Option(help="The whole run's total; data repeats to reach it. By default one epoch.")
    ] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data, in place of --steps.")] = None,
    learning_rate: Annotated[
        float | None, Option(help="The peak rate. By default it follows from the weights' size and the batch's.")
    ] = None,
    warmup: Annotated[float, Option(help="Steps of warm-up, or below 1, their share of the run.")] = Settings.warmup,
    schedule: Annotated[str, Option(help="The decay after warm-up: cosine, linear or constant.")] = Settings.schedule,
    weight_decay: Annotated[float, Option(help="On matrices; norms and biases have none.")] = Settings.weight_decay,
    max_grad_norm: Annotated[
        float, Option(help="The norm to clip the gradient to; 0 for none.")
    ] = Settings.max_grad_norm,
    objective: options.Objective = Settings.objective,
    beta: Annotated[
        float | None, Option(help="How firmly dpo and kto hold the model to what it was. By default 0.1.")
    ] = None,
    teacher: Annotated[str | None, Option(help="The model to distil, with the same vocabulary.")] = None,
    teacher_packed: Annotated[
        bool,
        Option(
            "--teacher-packed/--no-teacher-packed", help="Keep the teacher in 4 bits, or in its own quantized format."
        ),
    ] = False,
    teacher_offload: Annotated[str | None, Option(help="Keep the teacher's weights on the cpu or disk.")] = None,
    optimizer: Annotated[str, Option(help="adamw, muon or adamw8bit.")] = Settings.optimizer,
    seed: options.Seed = Settings.seed,
    column: options.Column = None,
    all_tokens: options.AllTokens = False,
    data_weights: options.DataWeights = None,
    chat_template: options.ChatTemplate = None,
    add_tokens: options.AddTokens = None,
    per_turn: options.PerTurn = False,
    zero: options.Zero = Settings.zero,
    grad_checkpoint: options.GradCheckpoint = False,
    keep_attention: options.KeepAttention = False,
    activation_offload: options.ActivationOffload = None,
    cpu_offload: options.CpuOffload = False,
    compile: options.Compile = False,
    reduce_dtype: Annotated[
        str | None, Option(help="With bfloat16, gradients are summed over ranks in half the bytes, and rounded.")
    ] = None,
    random_init: Annotated[bool, Option("--random-init", help="Start from the config alone.")] = False,
    rope_theta: Annotated[
        float | None, Option(help="A new base for the rotary embedding, to extend the context.")
    ] = None,
    lora: options.Lora = None,
    lora_alpha: Annotated[float | None, Option(help="By default twice the rank.")] = None,
    lora_targets: options.LoraTargets = None,
    qlora: options.QLora = False,
    merge: options.Merge = False,
    freeze: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave these parameters as they are, such as 'layers.[0-3]'. May be repeated."),
    ] = None,
    set: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Override an entry of the model's config; VALUE is JSON. May be repeated."),
    ] = None,
    eval_data: Annotated[
        list[str] | None, Option(help="Held-out data, scored at the start and the end. May be repeated.")
    ] = None,
    eval_every: Annotated[int | None, Option(help="Also score it every so many steps.")] = None,
    save_every: Annotated[int | None, Option(help="Write a checkpoint every so many steps, and at the end.")] = None,
    keep: Annotated[int, Option(help="How many checkpoints to keep.")] = Settings.keep,
    keep_best: Annotated[
        bool,
        Option("--keep-best/--no-keep-best", help="Save the model that had the lowest held-out loss, not the last."),
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the newest checkpoint in --out, if it has one.")
    ] = False,
    resume_from: Annotated[str | None, Option(help="Go on from this checkpoint.")] = None,
    overwrite: options.Overwrite = False,
    profile: Annotated[bool, Option("--profile", help="Write a trace of four steps to --out.")] = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard/--no-tensorboard", help="Also send metrics to TensorBoard.")
    ] = False,
    wandb: Annotated[bool, Option("--wandb/--no-wandb", help="Also send metrics to Weights & Biases.")] = False,
    config: Config = None,
    dtype: options.DType = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune a model."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given: dict[str, Any] = locals() | {
        "unsaid": tuple(name for name, source in sources.items() if source and source.name == "DEFAULT")
    }
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})
    request = Request(model, dtype, revision, trust_remote_code)

    def work(progress: Progress) -> Any:
        from shardwright.jobs.train.run import train

        def automatic(blueprint: Any, compute: Any, asked: Settings, *tuning: Any) -> dict[str, Any]:
            from shardwright.plan.automatic import choose

            return choose(
                blueprint, compute, asked.length, asked.batch_size, vars(asked) | asked.layout_options(), False, *tuning
            )

        return train(request, settings, progress, automatic)

    if ranks is None and "layout" in settings.unsaid and job_size() is None:
        ranks = _ranks_before(settings, device)
    report = running.run(work, running.ranks_for(layout, ranks), device, timeout)
    running.show(report, as_json, _text)
    if report is not None and not report.finished:
        raise Exit(128 + signal.SIGTERM)


def _ranks_before(settings: Settings, device: str | None) -> int | None:
    """The rank count of the run that is resumed, if this machine has that many devices."""
    from shardwright.runtime import documents

    if not (settings.resume or settings.resume_from):
        return None
    folder = paths.given(settings.resume_from).parent if settings.resume_from else paths.given(settings.out or "")
    with suppress(ShardwrightError, TypeError, KeyError):
        ranks = ranks_asked(str(documents.read(folder / "options.yaml")["layout"])) or 0
        from shardwright.runtime import devices

        most = limits.MOST_LOCAL_RANKS if devices.device_type(device) == "cpu" else devices.default_ranks(device)
        return ranks if 0 < ranks <= most else None
    return None


def _text(report: Any) -> str:
    if not report.finished:
        return f"Stopped after step {report.step}." + (" --resume goes on from there." if report.out else "")
    before, after = report.first_batch_loss
    return (
        f"The loss on the first batch went from {before:.4f} to {after:.4f} in {report.step} steps, at "
        f"{report.tokens_per_second:,.0f} tokens/s and {size_text(report.peak_memory_bytes)} on the largest rank."
        + (f" Saved to {report.out}." if report.out else "")
    )
