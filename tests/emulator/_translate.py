"""Turns preprocessed CUDA into C++ for the emulated GPU. Lines keep their numbers.

Only three things change: `asm` statements, declarations of shared memory, and how a kernel takes its arguments.
"""

import re

_STRING = r'"(?:[^"\\]|\\.)*"'
_LINE_MARKER = r'\n# \d+ ".*'
_ASM = re.compile(rf'\basm\s*(?:volatile\s*)?\(((?:{_STRING}|[^";])*)\)\s*;')
_SHARED = re.compile(r"(extern )?__shared__ (?:__align__\(\w+\) )?([\w:<> ]+?) (\w+)((?:\[[^;]*\])?);")
_TYPES = {"r": "u32", "l": "u64", "h": "u16", "n": "u32", "f": "float"}  # by constraint
_REGISTERS = {"pred": "bool", "b16": "u16", "b32": "u32", "b64": "u64", "f32": "float"}
_MEANINGLESS = re.compile(r"\.(sync|aligned|(relaxed|acquire|release)\.\w+|c[ags]|(L[12]|shared)(::\w+)?)\b")
_WITHOUT_EFFECT = re.compile(r"(fence|griddepcontrol|prefetch|setmaxnreg)\.")
_WGMMA = re.compile(r"wgmma\.mma_async\..*m64n(\d+)k\d+\.f32\.(\w+)\.(\w+)")


def translate(text):
    """Each kernel `name` gains an entry `run_name()`."""
    kernels = re.findall(r'extern "C"\s+void\s+(ep_\w+)\(', re.sub(_LINE_MARKER, "", text))
    text = _ASM.sub(lambda match: _statement(match[1]) + _line_breaks(match[0]), text)
    text = _SHARED.sub(lambda match: _shared(*match.groups()), text)
    text = re.sub(r"__grid_constant__ (\w+)", r"\1&", text)
    entry = 'extern "C" [[gnu::visibility("default")]] void run_{0}() {{ emu::call(ep::{0}); }}\n'
    return text + "".join(map(entry.format, kernels))


def _line_breaks(text):
    return "".join(re.findall(rf"{_LINE_MARKER}|\n", text))


def _shared(dynamic, kind, name, sizes):
    if dynamic:
        return f"{kind}* {name} = ({kind}*)emu::dynamic_shared();"
    place = f"emu::static_shared(&{name}_key, sizeof({kind}{sizes}))"
    return f"static char {name}_key; auto& {name} = *({kind}(*){sizes}){place};"


def _statement(body):
    """The operands are copied into registers of their constraints' types, and the outputs back from there."""
    template, rest = re.fullmatch(rf"((?:\s*{_STRING})+)(.*)", re.sub(_LINE_MARKER, "", body), re.DOTALL).groups()
    template = "".join(part[1:-1] for part in re.findall(_STRING, template))
    if "bra.uni" in template:  # The one branch is `part_schedule`'s, which only steers the compiler.
        return "{}"
    operands = [
        (mode, _TYPES[constraint], " ".join(expression.split()))
        for mode, constraint, expression in re.findall(r'"([=+]?)(\w)"\s*(\([^"]*\))', rest)
    ]
    instructions = filter(None, (each.strip(" {}") if "{%" not in each else each for each in template.split(";")))
    code = " ".join(_instruction(each.strip(), operands) for each in instructions)
    before = after = ""
    for number in sorted(set(map(int, re.findall(r"\boperand(\d+)", code)))):
        mode, kind, expression = operands[number]
        before += f"{kind} operand{number}" + ("; " if mode == "=" else f" = ({kind}){expression}; ")
        after += f" {expression} = operand{number};" if mode else ""
    return f"{{ using emu::u16, emu::u32, emu::u64; {before}{code}{after} }}"


def _instruction(text, operands):
    opcode, _, rest = text.lstrip("{ ").partition(" ")
    if opcode == ".reg":
        kind, _, names = rest.partition(" ")
        return f"{_REGISTERS[kind[1:]]} {', '.join(_arguments(names))};"
    if _WITHOUT_EFFECT.match(opcode):
        return ""
    if shape := _WGMMA.fullmatch(opcode):
        first, rest = re.fullmatch(r"\{%(\d+)[^}]*\},(.*)", rest).groups()  # The accumulators are an array.
        arguments = [
            shape[1],
            f"{{emu::{shape[2]}, emu::{shape[3]}}}",
            f"&{operands[int(first)][2]}",
            *_arguments(rest),
        ]
        return f"emu::ptx::wgmma({', '.join(arguments)});"
    name = re.sub(r"\.|::", "_", _MEANINGLESS.sub("", opcode))
    poll = "emu::poll(); " if re.match(r"ld\.(acquire|relaxed|volatile)", opcode) else ""
    return f"{poll}emu::ptx::{name}({', '.join(_arguments(rest))});"


def _arguments(text):
    for operand in re.split(r"[,|]", re.sub(r"[\[\]{}]", "", text)):
        if (operand := operand.strip()) not in ("", "_"):
            operand = re.sub(r"(?<![%\w])[a-z]\w*", r"register_\g<0>", operand)
            yield re.sub(r"%%(\w+)", r"emu::special::\1()", operand).replace("%", "operand")
