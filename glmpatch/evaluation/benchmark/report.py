"""One self-contained HTML page of the results."""

import base64
import importlib.util

import jinja2

from glmpatch.evaluation.benchmark import tables
from glmpatch.evaluation.benchmark.results import Results

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Serving benchmark</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em;
         color: #1c2330; background: white; overflow-wrap: anywhere }
  h3, figcaption { font-size: 1em; font-weight: 600; margin: 1.5em 0 .3em }
  .scroll { overflow-x: auto }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
  th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #d8dce3 }
  th { white-space: normal; overflow-wrap: normal; vertical-align: bottom }
  th:first-child, td:first-child { text-align: left; padding-left: 0 }
  .headline { font-size: 1.25em; font-weight: 600 }
  .note { background: #f4f1e6; padding: .4em .8em; white-space: pre-wrap }
  .better { color: #14693a; font-weight: 600 } .worse { color: #b3261e; font-weight: 600 }
  figure { margin: 0 } img { max-width: 100% }
  dl { display: grid; grid-template-columns: max-content 1fr; gap: .2em 1.5em } dd { margin: 0 }
</style>
{% macro show(table) %}
<h3>{{ table.title }}</h3>
<div class="scroll"><table>
<tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}
<td class="{{ cell.verdict }}">{{ cell.text }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% endmacro %}
{% macro define(facts) %}
<dl>{% for name, value in facts.items() %}<dt>{{ name }}</dt><dd>{{ value }}</dd>
{% endfor %}</dl>
{% endmacro %}
<h1>Serving benchmark</h1>
{% for cell in headlines %}<p class="headline {{ cell.verdict }}">{{ cell.text }}</p>{% endfor %}
{% for line in results.outcome %}<p>{{ line }}</p>{% endfor %}
{% for note in notes %}<p class="note">{{ note }}</p>{% endfor %}
{% for table in overview %}{{ show(table) }}{% endfor %}
{% for table in ratios %}{{ show(table) }}{% endfor %}
<p>{% if ratios %}A ratio is <span class="better">better</span> or <span class="worse">worse</span>
only where its whole confidence interval lies on one side of 1. All but the headline's are wider, to
allow for their number.{% endif %} Latency is the time from sending a request to its last token.
TTFT is the time to the first token, TPOT the time per later token, and ITL the gap between two
streamed chunks, each of which may hold several tokens.</p>
<h2>Active patches</h2>
{% for name, lines in patches.items() %}<h3>{{ name }}</h3>
<ul>{% for line in lines %}<li>{{ line }}</li>{% endfor %}</ul>{% endfor %}
{% if images %}<h2>Plots</h2>{% endif %}
{% for caption, image in images %}
<figure><figcaption>{{ caption }}</figcaption>
<img alt="{{ caption }}" src="data:image/svg+xml;base64,{{ image }}"></figure>
{% endfor %}
<h2>Measurements</h2>
{% for table in sides %}{{ show(table) }}{% endfor %}
<h2>Workloads</h2>
{{ define(results.workloads) }}
<h2>Conditions</h2>
{{ define(conditions) }}
</html>
"""


def render(results: Results) -> str:
    notes, drawn = list(tables.notes(results)), []
    if importlib.util.find_spec("matplotlib"):
        from glmpatch.evaluation.benchmark import plots

        drawn = plots.draw(results)
    else:
        notes.append("There are no plots, because matplotlib is not installed.")
    return jinja2.Template(_PAGE, autoescape=True).render(
        results=results,
        headlines=tables.headlines(results),
        notes=notes,
        overview=tables.overview(results),
        patches=tables.patches(results),
        conditions=tables.conditions(results),
        ratios=list(tables.ratio_tables(results)),
        sides=[*tables.side_tables(results), *tables.search_tables(results)],
        images=[(caption, base64.b64encode(svg.encode()).decode()) for caption, svg in drawn],
    )
