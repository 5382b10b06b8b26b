"""Draw docs/performance.svg from the first table of docs/performance.md, so that the two cannot differ."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"\| (.+?) \| .+? \| (.+?) \| ([\d.]+)x \|")
LABELS, PLOT, STEP, TOP = 450, 400, 24, 46
LEAST, MOST = 1 / 16, 4


def place(ratio):
    return LABELS + PLOT * math.log(min(max(ratio, LEAST), MOST) / LEAST) / math.log(MOST / LEAST)


def main():
    first_table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.M)[0]
    rows = ROW.findall(first_table)
    bottom = TOP + STEP * len(rows)
    width = LABELS + PLOT + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" font-family="sans-serif"'
        ' font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{width / 2}" y="22" text-anchor="middle" font-weight="bold">'
        "kidglove's time as a multiple of its peer's (left of 1x is faster)</text>",
    ]
    for tick in (1 / 16, 1 / 4, 1, 4):
        x, shade = place(tick), "#444" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {TOP - 6}V{bottom}" stroke="{shade}"/>')
        parts.append(f'<text x="{x:.0f}" y="{bottom + 18}" text-anchor="middle">{tick:.2g}x</text>')
    for number, (measure, peer, text) in enumerate(rows):
        y, ratio = TOP + STEP * number, float(text)
        left, right = sorted((place(1), place(ratio)))
        label = escape(f"{measure}, beside {re.sub(r':? [0-9.]+ m?s.*', '', peer)}".replace("`", ""))
        colour = "#2b7bba" if ratio <= 1 else "#d9822b"
        parts.append(f'<text x="{LABELS - 12}" y="{y + 13}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="17" fill="{colour}"/>')
        parts.append(f'<text x="{right + 5:.0f}" y="{y + 13}">{text}x</text>')
    (DOCS / "performance.svg").write_text("\n".join(parts) + "\n</svg>\n")


if __name__ == "__main__":
    main()
