"""Whether configs, tokenizers and processors whose texts differ mean the same. transformers loads both sides.

They do if it loads the same from both, and if the copy says nothing new that it did not load: other programs read keys
and files that transformers passes over.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version

from packaging.version import InvalidVersion, Version

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.base.log import printable
from clef_fp8.checkpoint.files import CONFIG, OF_A_TOKENIZER
from clef_fp8.checkpoint.quantization import without_quantization
from clef_fp8.prove.audit.files import loading
from clef_fp8.prove.audit.files.isolation import load_alone
from clef_fp8.prove.audit.files.json_diff import (
    ABSENT,
    Change,
    compare_texts,
    list_changes,
    list_dropped,
    look_up,
    spell,
)
from clef_fp8.prove.audit.files.loading import (
    AS_SAVED,
    GENERATION,
    PROCESSOR,
    PROCESSOR_PARTS,
    SETTINGS,
    STATED,
    TEMPLATE,
    TOKENIZER,
    UNSET,
    WITHOUT_CLASS,
    Loaded,
    Loader,
    explain,
    parse,
)
from clef_fp8.prove.audit.files.other_versions import (
    TIED,
    TIED_BY_TEXT_CONFIG,
    is_added_beside_scaled_ropes,
    is_older_default,
    list_other_readings,
)

Texts = Mapping[str, bytes]
Fault = tuple[str, str]  # a file, and what is wrong with it
LOADERS: dict[Loader, str] = {
    loading.load_config: r"config\.json",
    loading.load_generation: r"generation_config\.json",
    loading.load_tokenizer: r"""(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|chat_template)\.json
        | (vocab|merges)\.txt | (tokenizer|spiece|sentencepiece\.bpe)\.model | normalizer\.json
        | (chat_template|additional_chat_templates/[^/]+)\.jinja""",
    loading.load_processor: r"(video_)?(pre)?processor_config\.json",
    loading.load_pixel_scaling: "",  # these have no file of their own
    loading.load_video_class: "",
    loading.load_without_class: "",
}
# These read config.json too, where the model has this file: for older settings, and for `transformers_version`.
READS_CONFIG: dict[Loader, str] = {loading.load_generation: CONFIG, loading.load_tokenizer: TOKENIZER}
JUDGED = re.compile("|".join(filter(None, LOADERS.values())), re.VERBOSE)
VOCABULARY = re.compile(rf"(?!.*\.(py|pkl|bin|pth?|safetensors)$)({OF_A_TOKENIZER})", re.VERBOSE)  # no code or weights
READ_BY_KEY = re.compile(r".*config\.json|special_tokens_map\.json|added_tokens\.json")  # the others count as a whole
MAY_DIFFER = {
    "transformers_version": "which release saved the file",
    "use_cache": "true is its default",
    "_from_model_config": "which file the generation settings came from",
    **dict.fromkeys(("_name_or_path", "name_or_path", "special_tokens_map_file"), "a path that the loader replaces"),
    **dict.fromkeys(("is_local", "local_files_only"), "how the files were fetched"),
}
IN_EVERY_CONFIG = {
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "output_attentions",
    "output_hidden_states",
    *MAY_DIFFER,
}
# transformers 5.12 saves these defaults, which its models never use. 5.27 has none for the keys.
FORMER_DEFAULTS = {
    **{key: {"time_step_min": 0.001, "time_step_max": 0.1} for key in ("bamba", "falcon_h1", "granitemoehybrid")},
    **{key: {"num_experts": 256} for key in ("deepseek_v32", "glm_moe_dsa")},
}
BYTE_LEVEL = b'"ByteLevel"'  # transformers 5.27 picks a class by whether the text of tokenizer.json has this
OWN_CODE = re.compile(r'"(auto_map|trust_remote_code)": ')


def name_judge() -> str:
    try:
        return f"transformers {version('transformers')}"
    except PackageNotFoundError:
        raise ConversionError("The configs or tokenizers differ. To judge them: pip install transformers") from None


def blame_for_error(names: Sequence[str], error: str) -> list[Fault]:
    return [(name, f"{name_judge()} cannot load the copy: {error}") for name in names]


def load(loaders: Collection[Loader], texts: Texts) -> list[Loaded | str]:
    """From a folder that holds no code. A loader that fails gives its error."""
    try:
        configs = [spell(json.loads(texts[name])) for name in texts if name.endswith("config.json")]
    except (ValueError, RecursionError) as error:
        return [explain(error)] * len(loaders)
    if any(map(OWN_CODE.search, configs)):
        return ["it has code of its own (auto_map), which is not run"] * len(loaders)
    return load_alone(loaders, texts)


@lru_cache
def load_config(text: str) -> Loaded | None:
    """None if it is refused."""
    [loaded] = load([loading.load_config], {CONFIG: text.encode()})
    return None if isinstance(loaded, str) else loaded


def list_loaded(names: Collection[str]) -> list[str]:
    """Given no vocabulary, transformers makes up an empty tokenizer, so it gets any file that may hold one."""
    needs_vocabulary = TOKENIZER not in names
    return [name for name in names if JUDGED.fullmatch(name) or (needs_vocabulary and VOCABULARY.fullmatch(name))]


def read_ties(config: Json) -> set[bool]:
    """Whether the head is tied, by the config and by its text_config: each engine reads either. Empty if unknown."""
    stated = [section.get(TIED) for section in list_sections(config)]
    if not all(isinstance(each, bool) for each in stated):
        if not (loaded := load_config(json.dumps(without_quantization(config)))):
            return set()
        top, *inner = list_sections(loaded.state[CONFIG])
        stated = [*filter(None, stated), top.get(TIED), *(section[TIED] for section in inner if TIED in section)]
        if config["model_type"] in TIED_BY_TEXT_CONFIG:
            stated.append(config.get(TIED, TIED_BY_TEXT_CONFIG[config["model_type"]]))
    return set(map(bool, stated))


def load_with_another_value(text: bytes, path: Sequence[str]) -> Loaded | None:
    """Of a config. None if that value is refused."""
    config = json.loads(text)
    value = look_up(config, path)  # one of another type may be refused, even where it is not used
    other = not value if isinstance(value, bool) else value + 1 if isinstance(value, int | float) else "another"
    look_up(config, path[:-1])[path[-1]] = other
    return load_config(json.dumps(config))


def may_differ(name: str, change: Change) -> bool:
    """Inside a part's config, a path may name a model to fetch."""
    *parents, key = change.path or [""]
    is_setting = not parents or (parents[-1].endswith("_config") and "path" not in key)
    # Without a cache, models such as Doge, or any with LongRoPE, answer otherwise.
    usual = [True, ABSENT] if name == CONFIG else [True, ABSENT, None]  # a model takes a null for false
    is_plain = key != "use_cache" or all(spell(each) in map(spell, usual) for each in change[1:])
    # A class of another model_type takes any object of its own type for the whole config.
    is_single = not any(isinstance(each, dict | list) for each in change[1:])
    return name.endswith("config.json") and is_setting and key in MAY_DIFFER and is_plain and is_single


def list_changed_settings(original: Json, copy: Json) -> list[str]:
    """Of a config. Every class of config leaves the dtype to transformers."""
    paths = (change.path for change in list_changes(original, copy) if not may_differ(CONFIG, change))
    return [printable(".".join(path)) for path in paths if path[-1] not in ("dtype", "torch_dtype")]


def is_minor_upgrade(change: Change) -> bool:
    """transformers may mend the tokenizer of a config that was saved before 5.0.0, or by a prerelease of that."""
    if change.path != ("transformers_version",):
        return False
    try:
        versions = [Version(str(each)) for each in change[1:]]
    except InvalidVersion:
        return False
    return len({(each.major, each < Version(str(each.major))) for each in versions}) == 1


def is_left_to_default(change: Change, found: Loaded) -> bool:
    """Of a key that no saving would drop. Only transformers 4 dropped the two that are named here."""
    saved, was_set = look_up(found.repeated[AS_SAVED], change.path), change.before not in (ABSENT, None)
    is_dropped = was_set and saved is not ABSENT and spell(change.after) != spell(saved)  # a null is no better
    is_excused = may_differ(CONFIG, change) or change.path[-1] in (TIED, "is_encoder_decoder")
    return is_dropped and not is_excused


def list_left_out(change: Change, found: Loaded) -> list[str]:
    """What a new object lacks. A part's config may have been saved by a release with fewer keys."""
    saved = look_up(found.repeated[AS_SAVED], change.path)
    if not (isinstance(change.after, dict) and isinstance(saved, dict)) or "model_type" in saved:
        return []
    return [".".join((*change.path, key)) for key in saved if saved[key] is not None and key not in change.after]


def list_stated(texts: Texts, name: str) -> list[set[str]]:
    """The keys that have a value, in each place that holds this part of a processor."""
    nested = json.loads(texts.get(PROCESSOR, b"{}"))
    places = [nested.get(key) for key in PROCESSOR_PARTS[name]] + [json.loads(texts.get(name, b"null"))]
    return [{key for key in place if place[key] is not None} for place in places if isinstance(place, dict)]


@dataclass(frozen=True)
class Judge:
    original: Texts
    copy: Texts
    dtype: str | None  # of the original's weights
    has_own_class: bool  # of config, in vLLM

    def find_faults(self, changed: Collection[str]) -> list[Fault]:
        faults: list[Fault] = []
        sides = load(LOADERS, self.original), load(LOADERS, self.copy)
        for (loader, pattern), wanted, found in zip(LOADERS.items(), *sides, strict=True):
            own = sorted(name for name in changed if re.fullmatch(pattern, name, re.VERBOSE))
            if own or not faults:  # each loader reads the others' files too
                blamed = min(own or set(changed) & PROCESSOR_PARTS.keys() or changed)
                if isinstance(wanted, str):
                    faults += self.compare_unjudged(loader, own, wanted)
                elif isinstance(found, str):
                    faults += blame_for_error(own or [blamed], found)
                else:
                    faults += self.compare(wanted, found, own, blamed)
        is_found = {BYTE_LEVEL in side[TOKENIZER] for side in (self.original, self.copy) if TOKENIZER in side}
        if len(is_found) > 1:
            faults.append((TOKENIZER, f"only one side spells out {BYTE_LEVEL.decode()}, by which a class is chosen"))
        if self.may_mend_one_tokenizer():
            faults.append(
                (CONFIG, "only one side has a transformers_version, and 5.12 obeys fix_mistral_regex by that")
            )
        return list(dict.fromkeys(faults))

    def may_mend_one_tokenizer(self) -> bool:
        """Without a version, transformers 5.12 takes any model for a Mistral."""
        is_stated = {bool(json.loads(side[CONFIG]).get("transformers_version")) for side in (self.original, self.copy)}
        return len(is_stated) > 1 and b"fix_mistral_regex" in self.original.get(SETTINGS, b"")

    def compare_unjudged(self, loader: Loader, changed: Sequence[str], error: str) -> list[Fault]:
        unjudged = [*changed, CONFIG] if READS_CONFIG.get(loader) in self.original else changed
        faults = [(name, fault) for name in unjudged for fault in self.list_text_changes(name)]
        return [(faults[0][0], f"{name_judge()} cannot judge the original: {error}"), *faults] if faults else []

    def compare(self, wanted: Loaded, found: Loaded, changed: Sequence[str], blamed: str) -> list[Fault]:
        try:
            faults = [
                (name if name in changed else blamed, str(change))
                for name in wanted.state
                for change in list_changes(wanted.state[name], found.state[name])
                if not may_differ(name, change) and not self.fills_gap(name, change, wanted)
            ]
            faults = faults or [(name, fault) for name in changed for fault in self.list_unloaded(name, found)]
            return faults or [(blamed, fault) for fault in self.list_unstated(found)]
        except ConversionError:
            raise
        except Exception as error:  # the parsers raise any kind
            return blame_for_error(changed or [blamed], explain(error))

    def list_text_changes(self, name: str) -> list[str]:
        if name not in self.copy or name not in self.original:
            return ["not in the original" if name in self.copy else "the original has it"]
        if name in (CONFIG, GENERATION):
            return compare_texts(self.original[name], self.copy[name], in_order=False, excuses=is_minor_upgrade)
        return compare_texts(self.original[name], self.copy[name])

    def fills_gap(self, name: str, change: Change, wanted: Loaded) -> bool:
        """Saving writes out the dtype that a part was loaded in, and gives tokenizer and processor one template."""
        if name == CONFIG and "rope_parameters" in change.path[-2:-1] and change.before is ABSENT:
            rope = look_up(wanted.state[CONFIG], change.path[:-1])  # 5.12 leaves these beside the layers' own ropes
            is_leftover = (change.path[-1], change.after) in (("rope_theta", None), ("rope_type", "default"))
            is_scaled = is_added_beside_scaled_ropes(change, wanted.state[CONFIG])
            return is_leftover and not is_scaled and all(isinstance(each, dict) for each in rope.values())
        if WITHOUT_CLASS in change.path[:1]:  # the load with the class has shown that a new setting is its default
            return change.path[1] not in wanted.repeated[STATED] or change.path[1] in MAY_DIFFER
        if name == CONFIG and change.before is ABSENT:
            default = look_up(FORMER_DEFAULTS, [wanted.state[CONFIG]["model_type"], *change.path])
            return spell(change.after) == spell(default)
        if name == CONFIG and change.path[-1] == "dtype":
            return change.before is None and change.after == (wanted.state[CONFIG]["dtype"] or self.dtype)
        return name == TEMPLATE and change.before is None and change.after in wanted.state[TEMPLATE].values()

    def list_unstated(self, found: Loaded) -> Iterator[str]:
        """vLLM's classes read keys from a processor's files themselves."""
        for name in PROCESSOR_PARTS.keys() & found.repeated.keys():
            before, after, saved = list_stated(self.original, name), list_stated(self.copy, name), found.repeated[name]
            if after == before:
                continue
            for stated in after or [set()]:  # one place may hide another, and readers differ in which
                if lost := set().union(*before).intersection(saved) - stated:
                    yield f"{min(lost)} is left to its default, which vLLM does not take from transformers"

    def list_unloaded(self, name: str, found: Loaded) -> Iterator[str]:
        """What the copy's file says that is neither the original's nor what was loaded."""
        if name not in self.copy:
            says_more = name == GENERATION and json.loads(self.original[name]).keys() - IN_EVERY_CONFIG
            if name == TOKENIZER or says_more:
                yield "the original has it, and some programs read no other"
            if not READ_BY_KEY.fullmatch(name):
                return
        written, shown = parse(name, self.copy.get(name, b"{}")), (found.state | found.repeated).get(name)
        before = parse(name, self.original[name]) if name in self.original else {}
        if name == TOKENIZER:  # older releases wrote keys that are no longer read, so only new ones count
            old = list_dropped(json.loads(self.original.get(name, b"{}")), before)
            if new := set(list_dropped(json.loads(self.copy[name]), written)).difference(old):
                yield f"{min(new):.100}, which {name_judge()} does not load"
        if not READ_BY_KEY.fullmatch(name):
            if spell(written) not in (spell(before), spell(shown)):
                yield f"{next(list_changes(before, written))}, which {name_judge()} does not load"
            return
        for change in list_changes(before, written) if name == CONFIG and self.has_own_class else ():
            for key in list_left_out(change, found):
                yield f"{key} is left out of a new object, which vLLM may take for the whole"
        for change in list_changes(before, written, by_key=name == CONFIG):
            if name == CONFIG and (is_left_to_default(change, found) or self.is_lost_in_renaming(change, found)):
                yield f"{change}; vLLM has config classes of its own, with other defaults"
            if name == CONFIG and not may_differ(name, change):
                readings = list_other_readings(change, before, written, found)
                yield from (f"{change}; {reading}" for reading in readings)
            if change.path == ("tokenizer_class",) and change.before is not ABSENT and change.after in (ABSENT, None):
                yield f"{change}; versions of transformers have other defaults"
            is_unset = change.before is ABSENT and change.after in UNSET and name not in (GENERATION, *PROCESSOR_PARTS)
            is_empty = change.after is ABSENT or is_unset
            if is_empty or may_differ(name, change) or spell(change.after) == spell(look_up(shown, change.path)):
                continue
            if name != CONFIG or not (is_older_default(change, found) or self.is_read(change.path, found)):
                yield f"{change}, which {name_judge()} does not load"

    def is_read(self, path: Sequence[str], found: Loaded) -> bool:
        """A key of the config may be loaded under another name. Then another value there changes what is loaded."""
        return load_with_another_value(self.copy[CONFIG], path) != found

    def is_lost_in_renaming(self, change: Change, found: Loaded) -> bool:
        """Saving moves some keys, such as rope_theta. Another value shows where to, and the copy must state that."""
        if change.before in (ABSENT, None) or change.after not in (ABSENT, None):
            return False
        if look_up(found.repeated[AS_SAVED], change.path) is not ABSENT:
            return False
        other, copy = load_with_another_value(self.original[CONFIG], change.path), json.loads(self.copy[CONFIG])
        places = list_changes(found.repeated[AS_SAVED], other.repeated[AS_SAVED]) if other else ()
        return any(each.before is not ABSENT and look_up(copy, each.path) is ABSENT for each in places)
