"""The headline times of one run, as a bar chart in SVG."""

_OURS, _THEIRS = "#33507a", "#b4bcc8"
_CHARTS = {
    "One new column from Parquet": {
        "This tool: prepare and write, verified": ("column prepare", "column write"),
        "Only decoding and encoding the files": ("floor",),
        "DuckDB MERGE, unverified": ("DuckDB MERGE",),
        "Spark MERGE, unverified": ("Spark MERGE",),
    },
    "The comments fill": {
        "This tool: prepare and write, verified": ("prepare", "write"),
        "The method that it replaces": ("baseline prepare", "baseline write"),
    },
}


def draw(seconds: dict[str, float], rows: int) -> str:
    charts = {
        title: {name: sum(seconds[step] for step in steps) for name, steps in bars.items() if steps[-1] in seconds}
        for title, bars in _CHARTS.items()
    }
    scale, y, shapes = 400 / max(time for bars in charts.values() for time in bars.values()), 0, []
    for title, bars in charts.items():
        shapes.append(f'<text x="10" y="{(y := y + 34)}" font-weight="bold">{title}, {rows:,} rows</text>')
        for name, time in bars.items():
            y, colour = y + 26, _OURS if name.startswith("This") else _THEIRS
            shapes.append(f'<text x="10" y="{y}">{name}</text>')
            shapes.append(f'<rect x="290" y="{y - 14}" width="{time * scale:.0f}" height="18" fill="{colour}"/>')
            shapes.append(f'<text x="{296 + time * scale:.0f}" y="{y}">{time:.0f} s</text>')
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y + 20}" {font}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
