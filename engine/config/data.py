"""Declares the keys of the data and of the batch."""

import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from maxdeck.engine.config import values
from maxdeck.engine.config.fields import Amount, Count, CountOrAll, Int, Names, Positive, Section, Tag, Whole, key

DEFAULT_TFDS_NAME = "c4/en:3.1.0"  # MaxText's. It counts only where there is such a folder.
DATA_KEYS = ("hf_path", "hf_train_files", "grain_train_mixture_config_path", "dataset_path")  # The first that is set.
Placeholder = Annotated[str, Field(min_length=1)]
_WEIGHTED = re.compile(r"\s*(.+?)\s*,\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)\s*")


def weighted_paths(text: str) -> list[tuple[str, float]]:
    """Parses a mixture such as `web,0.7;code,0.3`, as in MaxText. A file that has such a name is only that file."""
    parts = [_WEIGHTED.fullmatch(part) for part in text.rstrip("; ").split(";")]
    if os.path.exists(text) or not all(parts):  # noqa: PTH110 (never raises)
        return [(text, 1.0)]
    return [(part[1], float(part[2])) for part in parts if part]


def _mixture(value: Any) -> Any:
    """Validates a mixture, which a YAML file may also give as a mapping from each path to its weight."""
    text = ";".join(f"{path},{weight}" for path, weight in value.items()) if isinstance(value, dict) else value
    if not isinstance(text, str):
        return text
    found = weighted_paths(text)
    if (isinstance(value, dict) and found == [(text, 1.0)]) or not any(weight for _, weight in found):
        raise ValueError("should give each path a weight of 0 or more, and not all 0: 'web/*.jsonl,0.7;code,0.3'")
    return text


def _weights_by_step(value: Any) -> Any:
    value = values.parse_value(value)
    try:
        changes = sorted(
            (values.whole_number(step), [*map(float, values.listed(x))]) for step, x in dict(value).items()
        )
    except (TypeError, ValueError):
        changes = [(0, [])]
    if not all(any(weights) for _, weights in changes):
        raise ValueError("should map steps to weights that are not all 0, as in {1000: [0.2, 0.8]}")
    return changes


def _as_json_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError("should be an encoding that Python knows, such as cp1251, shift_jis or gbk") from None
    return name


class DataConfig(Section):
    """Holds the keys that say where the data is, and how it is tokenized, shuffled and packed."""

    dataset_type: Literal["grain", "synthetic"] | None = key(
        None,
        "grain reads files, of any format; synthetic repeats one batch of random tokens. Auto: grain.",
        Tag.DATA_ORDER,
    )
    dataset_path: Annotated[str, BeforeValidator(_mixture)] = key(
        "",
        "A file, folder or glob: local, gs://, s3:// or hf://. Or python-stdlib, or a mixture: 'web,0.7;code,0.3'.",
        Tag.INPUT,
    )
    grain_train_mixture_config_path: str = key("", "A mixture as a JSON file, in place of dataset_path.", Tag.INPUT)
    mixture_weights: Annotated[tuple[tuple[Whole, tuple[Amount, ...]], ...], BeforeValidator(_weights_by_step)] = key(
        (), "The mixture's weights from later steps on: {9000: [0.2, 0.8]}.", Tag.RESULT
    )
    dataset_name: str = key(
        DEFAULT_TFDS_NAME, "A TFDS data set within dataset_path. In RL without that, one on the hub."
    )
    train_split: str = key("train", "The split to train on, of a folder or a hub data set. all reads a whole folder.")
    hf_path: str = key(
        "", "A Hugging Face data set in place of dataset_path: OWNER/NAME[@REVISION], or a folder.", Tag.INPUT
    )
    hf_name: str = key("", "The subset (configuration) of hf_path.")
    hf_data_dir: str = key("", "Read only this folder of hf_path.")
    hf_train_files: str = key("", "Read only the files of hf_path that match this glob.", Tag.INPUT)
    eval_dataset_path: str = key(
        "",
        "Files to evaluate on. Without them, evaluation holds out part of dataset_path.",
        Tag.INPUT,
        Tag.EVALUATION_DATA,
    )
    eval_split: str = key(
        "validation",
        "The split of eval_dataset_path, or else of the training set, to evaluate on.",
        Tag.INPUT,
        Tag.EVALUATION_DATA,
    )
    eval_dataset_name: str = key(
        DEFAULT_TFDS_NAME,
        "The TFDS data set that has eval_split, if it is not dataset_name.",
        Tag.INPUT,
        Tag.EVALUATION_DATA,
    )
    hf_eval_split: str = key("", "The split of hf_path to evaluate on.", Tag.INPUT, Tag.EVALUATION_DATA)
    hf_eval_files: str = key("", "The files of hf_path to evaluate on.", Tag.INPUT, Tag.EVALUATION_DATA)
    eval_holdout_fraction: Annotated[float, Field(gt=0, lt=1)] = key(
        0.05, "The share of documents to hold out for evaluation, up to 256 of them.", Tag.DATA_ORDER
    )
    train_data_columns: Names = key(
        ("text",),
        "The field of a row that holds its text or token ids; in SFT, those that hold its conversation.",
        Tag.DATA_ORDER,
    )
    ignored_columns: Names = key(
        (), "Fields of the rows that are left out, though they hold text or media.", Tag.RESULT, Tag.NOT_IN_RUN_NAME
    )
    row_template: Annotated[str, BeforeValidator(_as_json_text)] = key(
        "",
        'Jinja that makes known fields from a row\'s own: {"prompt": "{{ title }}", "completion": "{{ body }}"}.',
        Tag.DATA_ORDER,
    )
    data_encoding: Annotated[str, AfterValidator(_text_encoding)] = key(
        "",
        "The encoding of text, JSON and CSV files, such as cp1251. Empty: UTF-8, UTF-16 or Windows-1252.",
        Tag.RESULT,
        Tag.NOT_IN_RUN_NAME,
    )
    eval_data_columns: Names = key((), "train_data_columns for eval_dataset_path, if it differs.")
    tokenizer_path: str = key(
        "",
        "A hub id, folder, run, SentencePiece or tiktoken file, or bytes. Empty: the model's own.",
        Tag.DATA_ORDER,
        Tag.INPUT,
    )
    chat_template: str = key("", "Jinja text that replaces the tokenizer's chat template.", Tag.DATA_ORDER)
    chat_template_path: str = key(
        "", "A chat template from a Jinja file, a JSON file with that key, or a MODEL.", Tag.DATA_ORDER, Tag.INPUT
    )
    new_tokens: Names = key(
        (),
        "Strings to add to the tokenizer as one token each. Their embeddings are trained, under LoRA too.",
        Tag.DATA_ORDER,
    )
    use_sft: bool = key(
        False, "Train on rows that are conversations. `maxdeck sft` sets it.", Tag.DATA_ORDER, Tag.IN_STEP
    )
    use_dpo: bool = key(
        False, "Train on rows that are preference pairs. `maxdeck dpo` sets it.", Tag.DATA_ORDER, Tag.IN_STEP
    )
    sft_train_on_completion_only: bool = key(
        True, "In SFT, compute the loss only on the assistant's replies.", Tag.DATA_ORDER, Tag.IN_STEP
    )
    drop_reasoning: bool = key(
        False, "Leave the replies' reasoning out, and learn only their answers.", Tag.RESULT, Tag.NOT_IN_RUN_NAME
    )
    train_image_column: str = key(
        "image", "A field that holds a row's images, beside image and images.", Tag.DATA_ORDER, Tag.MEDIA
    )
    eval_image_column: str = key("image", "train_image_column for eval_dataset_path, if it differs.", Tag.MEDIA)
    image_placeholder: Placeholder = key("<|image|>", "Marks where an image goes in a text.", Tag.DATA_ORDER, Tag.MEDIA)
    video_placeholder: Placeholder = key("<|video|>", "Marks where a video goes in a text.", Tag.DATA_ORDER, Tag.MEDIA)
    audio_placeholder: Placeholder = key("<|audio|>", "Marks where audio goes in a text.", Tag.DATA_ORDER, Tag.MEDIA)
    max_media_tokens_per_seq: Count | None = key(
        None,
        "The most media tokens in a row. The towers process this many in every step. Auto: max_target_length.",
        Tag.DATA_ORDER,
        Tag.IN_STEP,
        Tag.MEDIA,
    )
    max_image_tokens: Count | None = key(
        None,
        "Scale an image down to this many tokens. Auto: as its processor does, up to half of max_target_length.",
        Tag.DATA_ORDER,
        Tag.MEDIA,
    )
    max_video_tokens: Count | None = key(
        None,
        "Scale a video down to this many tokens for all of its frames. Auto: as for max_image_tokens.",
        Tag.DATA_ORDER,
        Tag.MEDIA,
    )
    add_bos: bool = key(True, "Start each text with the tokenizer's BOS token, if it has one.", Tag.DATA_ORDER)
    add_eos: bool = key(True, "End each text with the tokenizer's EOS token, if it has one.", Tag.DATA_ORDER)
    max_target_length: Count | None = key(
        None,
        "The sequence length, in training and decoding. Auto: 2048, or the model's context if that is shorter.",
        Tag.DATA_ORDER,
        Tag.IN_STEP,
    )
    packing: bool = key(True, "Pack several documents into a row. They never attend to one another.", Tag.DATA_ORDER)
    grain_packing_type: Literal["first_fit", "best_fit", "concat_then_split"] = key(
        "first_fit",
        "first_fit and best_fit cut only documents longer than a row. concat_then_split cuts anywhere, and leaves no "
        "padding.",
        Tag.DATA_ORDER,
    )
    bos_at_cuts: bool | None = key(
        None,
        "With concat_then_split, put BOS in place of the first input after a cut. Auto: add_bos.",
        Tag.RESULT,
        Tag.KEPT,
    )
    max_segments_per_seq: CountOrAll | None = key(
        None, "The most documents in a row; -1 for any number. Auto: about four times the average.", Tag.DATA_ORDER
    )
    num_epoch: CountOrAll | None = key(
        None,
        "Epochs before the run stops; -1 repeats the data for ever. Auto: -1 if steps is set, else 1.",
        Tag.NOT_IN_RUN_NAME,
    )
    enable_data_shuffling: bool = key(True, "Shuffle the documents, anew for each epoch.", Tag.DATA_ORDER)
    data_shuffle_seed: Whole = key(
        0, "Seeds the order of the data, the held-out part and synthetic data.", Tag.DATA_ORDER
    )
    data_streams: Count | None = key(
        None,
        "Independently packed streams; it divides the global batch. Auto: up to 256, by the size of the data.",
        Tag.DATA_ORDER,
    )
    stream_above_gb: Annotated[float, Field(ge=-1)] | None = key(
        None,
        "A larger data set without an index is read a few files at a time. 0: every one; -1: none. Auto: 4.",
        Tag.DATA_ORDER,
    )
    split_shards: bool | None = key(
        None,
        "In streamed data, split large Parquet files into shards, and divide the shards that are left over so that a "
        "data stream opens at most two. Auto: true.",
        Tag.DATA_ORDER,
    )
    max_bad_rows: Whole = key(
        0, "Skip and count rows that cannot be read, up to this many in an epoch.", Tag.NOT_IN_RUN_NAME
    )
    skip_documents: Annotated[Names, AfterValidator(values.files_and_lines)] = key(
        (),
        "Documents to leave out of training, each as FILE:LINE or FILE:ROW. All others keep their batches.",
        Tag.NOT_IN_RUN_NAME,
        Tag.RESULT,
    )
    grain_worker_count: Annotated[Int, Field(ge=-1, le=1024)] = key(
        0,
        "Processes that read and tokenize on each host. 0 uses a thread, and -1 half of the cores.",
        Tag.INCIDENTAL,
        Tag.NOT_IN_RUN_NAME,
    )

    def placeholder(self, kind: str) -> str:
        """Returns the marker for an image, a video or audio."""
        return getattr(self, f"{kind}_placeholder")

    @property
    def puts_bos_at_cuts(self) -> bool:
        """Returns whether the rest of a document that concat_then_split has cut starts with BOS."""
        is_wanted = self.add_bos if self.bos_at_cuts is None else self.bos_at_cuts
        return is_wanted and self.packing and self.grain_packing_type == "concat_then_split"

    @property
    def data_key(self) -> str:
        """Returns the key that says where the data is."""
        return next((name for name in DATA_KEYS if getattr(self, name)), "dataset_path")

    @property
    def is_mixture(self) -> bool:
        """Returns whether the job mixes several data sets."""
        if self.data_key == "dataset_path":
            return len(weighted_paths(self.dataset_path)) > 1
        return self.data_key == "grain_train_mixture_config_path"

    @property
    def names_evaluation_data(self) -> bool:
        """Returns whether a key names evaluation data. MaxText's default split does not count: base.yml has it."""
        return bool(self.changed_keys(Tag.EVALUATION_DATA))


class BatchConfig(Section):
    """Holds the batch size, gradient accumulation and the batch size ramp-up."""

    per_device_batch_size: Annotated[float, Field(gt=0, lt=2**20)] | None = key(
        None,
        "Rows on each device in one microbatch. It may be a fraction. Auto: 8192 tokens' worth, or 2048 on a CPU.",
        Tag.INCIDENTAL,
    )
    global_batch_size: Count | None = key(
        None, "Rows in one update. It overrides per_device_batch_size. Auto: that size x devices x accumulation steps."
    )
    gradient_accumulation_steps: Count = key(
        1, "Microbatches in one update. If it is not given, RL, DPO, KTO and reward modelling choose it."
    )
    pack_examples: bool = key(
        True,
        "In DPO, KTO and reward modelling, pack a batch into its first microbatches, with a pair's prompt stored once.",
        Tag.IN_STEP,
    )
    enable_rampup_batch_size: bool = key(False, "Start with a smaller batch, and let it grow in equal stages.")
    per_device_batch_size_start: Positive = key(
        4.0, "The ramp-up's first batch size, for each device and microbatch.", Tag.RAMP
    )
    per_device_batch_size_increment: Positive = key(
        2.0, "What each stage of the ramp-up adds to the per-device batch size.", Tag.RAMP
    )
    global_batch_size_start: Count | None = key(
        None, "The ramp-up's first global batch size. Auto: from per_device_batch_size_start.", Tag.RAMP
    )
    global_batch_size_increment: Count | None = key(
        None, "What each stage adds to the global batch size. Auto: from per_device_batch_size_increment.", Tag.RAMP
    )
    global_rampup_samples: Count = key(
        500, "Rows that are trained on before the batch reaches its full size.", Tag.RAMP
    )

    @property
    def has_microbatches(self) -> bool:
        """Returns whether gradient_accumulation_steps was given, even as its default."""
        return "gradient_accumulation_steps" in self.model_fields_set
