"""Pieces of Jinja, for comparing the template compiler with Dynamo's engine one construct at a time."""

DATA = {
    "t": True,
    "z": 0,
    "n": None,
    "f": 1e-7,
    "l": [1, "a'\"\n", None, {"b": 1.5}],
    "s": " <é\x1c",
    "i": -7,
}
_EXPRESSIONS = r"""
true ; none ; 1.0 ; d.f ; d.l ; d.l|string ; d.f|string ; [d.u] is sequence ; (1, 2) ; {'b': 1, 'a': d.z}
d.items ; d['keys'] ; d.l[5] ; d.l[-1] ; d.l.0 ; d.l.x ; d.s[1] ; d.s.x ; d.n.x ; d.n[0] ; d.u.x ; d.u[0]
d.i[0]
d.l[1:] ; d.l[:-1] ; d.l[9:] ; d.l[-9:2] ; d.l[::-1] ; d.s[::-1] ; d.s[1:3] ; d.u[1:] ; d.n[1:]
'a' ~ true ~ none ~ d.u ~ 1 ; 'a' + d.s|trim + 'b' ; 'a' + 1 ; 'a' + d.u ; d.s + d.n ; d.l + [1] ; d.i + 1
d.i - 1 ; d.i * 2 ; d.i // 2 ; d.i % 3 ; -(d|length) ; d.i < 0 ; d.s >= 'a' ; d.f > 0 ; 1 + 2 ~ '' == '3'
d.u == none ; d.u == d.v ; d.t == 1 ; d.l[:1] == [1] ; d.z != false ; d.z and 1 ; d.u or 'x' ; d.s and d.i
not d.u
('a' if d.z) ~ 'b' ; 'y' if d.l[9:] else 'n' ; 'y' if {} else 'n' ; not d.u is defined
'é' in d.s ; 1 in 'a1' ; d.u in 'abc' ; 'a' in d.u ; 'a' in d.n ; 'z' in d ; none not in d.l
d.u is none ; d.n is none ; d.u is undefined ; d.n is iterable ; d.u is iterable ; d.s is iterable
d.i is iterable
d.s is sequence ; d is sequence ; d.l is sequence ; d.l[1:] is sequence ; (d.l + [1]) is sequence
messages is sequence ; messages[:1] is sequence ; d.l|select is sequence ; d|items is sequence
range(1) is sequence
d.keys() is sequence ; d.l|reverse is sequence ; d|dictsort is sequence ; d.l|map('string') is sequence
d.s.split('<') is sequence ; d.s.split() is sequence ; d.s.splitlines() is sequence
(d|items|first) is sequence
d.t is number ; d.f is number ; d.f is float ; d.t is integer ; d.t is boolean ; d.z is false ; d.t is true
d is mapping ; d.l is mapping ; d.u is string ; d.i is odd ; d.z is even ; d.z is equalto 0
'a' is in 'abc'
d|length ; d.s|length ; d.u|length ; d.n|length ; d.i|length ; d.l|first ; []|last ; d.s|last
d.u|default('x') ; d.n|default('x') ; ''|default('x', true) ; d.u|d ; d.l|join(',') ; d.u|join
', '.join(d.l)
d.s|trim ; d.u|trim ; d.n|trim ; 'xax'|trim('x') ; d.u|string ; d.n|string ; d.i|safe
'aba'|replace('a', 'c')
'aB c'|upper ; 'aB c'|lower ; 'aB c'|capitalize ; 'aB'.upper() ; 'aB'.lower() ; 'aB c'.capitalize()
d|tojson ; d|tojson(indent=2) ; []|tojson(indent=4)
d.u|tojson
'\u007f\u2028\b\f\u0001'|tojson ; '{"a": [1e21, -0.0]}'|fromjson|tojson ; d.l|from_json
d|list ; d.u|list ; 'ab'|list ; d|items|map('first')|list ; d.items()|length ; d.u|items ; d.s.items()
d|dictsort|map('first')|join ; d.l|reverse|list ; 'abc'|reverse ; range(1, 7, 2)|list ; range(3)[1]
d.l|select|list ; d.l|reject('string')|list ; d.l|select('in', [1, none])|list ; 'y' if []|select else 'n'
[{'a': 1}, {}]|selectattr('a')|list ; messages|rejectattr('role', 'equalto', 'user')|list
[{'a': {'b': 1}}]|map(attribute='a.b')|list ; messages|selectattr('name', 'undefined')|list|length
d.get('q') ; d.get('q', 'x') ; d.get('i') ; d.keys()|list ; d.values()|list|length ; d.u.get('a')
d.l.strip()
d.s.strip() ; d.s.lstrip() ; d.s.rstrip('\u001c') ; 'a,b,c'.split(',', 1) ; ' a  b\u001cc'.split()
'a\nb\r\n'.splitlines()
'abc'.startswith(('a', 'b')) ; 'abc'.endswith('b') ; 'aaa'.replace('a', 'b', 2) ; 'abc'.replace('', '-')
tools ; bos_token ; eos_token ; unk_token ; pad_token is defined ; add_generation_prompt
tool_choice is defined
strftime_now('%Y') ; strftime_now is defined ; raise_exception('no') ; 'a\u00e9\'' "b"
d ; [d.f, 1.5, 1e16, 1.5e300] ; 1e21 ~ '' ; ['日本 e\u0301 \u00a0\u200d\u007f\uff9e\\'] ; d.f ~ ''
['b', 'A', 'a', 'b']|unique|list ; ['b', 'A', 'a']|unique(case_sensitive=true)|list
[1, 2, 1]|unique is sequence
[{'a': 2}, {'a': 1}, {'a': 2, 'b': 1}]|sort(attribute='a') ; ['b', 'a', 'B']|sort ; [1, 3]|sort(reverse=true)
['b', 'a', 'B']|sort(case_sensitive=true) ; [{'a': 'x'}, {'a': 'X'}]|unique(attribute='a')|list ; d.l|count
'0.5'|float ; 2|float ; d.n|float ; d.t|float ; '07'|int ; '-3'|int ; 2.7|int ; d.u|int ; d.t|int
'%s-%d%%'|format('a', 2) ; '%02d %.2f'|format(3, 0.5) ; '<{}|{}>'.format('a', 1) ; '{1}{0}'.format('a', 'b')
d.z is sameas false ; d.t is sameas true ; dict(a=1) ; dict({'a': 1, 'b': 2}, a=3)
dict({'z': 1}, **{'b': 2})
'ÉİΣ ΑΣ ǅ'|lower ; 'éßŉǅ日'|upper
{'日': 1, 'b': 2, 'A': 3}|dictsort ; tools is sequence ; messages|length > 0 ; d.i|length == 0
"""
_STATEMENTS = [
    "a\n  {% generation %}\nb\n  {% endgeneration %}\nc {%- generation -%} d {%- endgeneration %}\n e",
    "{% set ns = namespace(on=true) %}{% for i in [1, 2, 3] %}{% set n = d|length - loop.index0 %}"
    "{% if ns.on and i > 0 and n %}{{ n }}{% set ns.on = i < 2 %}{% endif %}{% endfor %}",
    "{% for m in [{}, {'on': 1}] %}{% if m.on and d.t %}{{ loop.index }}{% endif %}{% endfor %}",
    "{% for i in [1, 2] %}{{ z }}{% set z = i %}{% endfor %}{{ z }}",
    "{% set z = 5 %}{% for i in [1, 2] %}{{ z }}{% set z = i %}{{ z }}{% endfor %}{{ z }}",
    "{% for i in d.n %}a{% else %}b{% endfor %}{% for i in 'ab' %}{{ i }},{% else %}b{% endfor %}",
    "{% for i in [1, 2, 3] %}{{ loop.previtem }}-{{ loop.nextitem }}{% if i == 1 %}{% continue %}{% endif %}"
    "{{ [loop.index, loop.revindex, loop.revindex0, loop.length, loop.first] }}{% break %}{% endfor %}",
    "{% for k, v in d|items if v %}{{ k }}{{ loop.last }}{% for j in d %}{{ loop.index0 }}"
    "{% endfor %}{% endfor %}",
    "{% macro m(a, b=2) %}{{ a }}{{ b }}{{ z }}{% endmacro %}{% set z = 3 %}{{ m() }}"
    "{{ m(1, b=4) }}{{ m(1, none) }}",
    "{% macro p() %}{{ i }}{% set z = 1 %}{% endmacro %}{% for i in [1] %}{{ p() }}{{ z }}{% endfor %}",
    "{% set q %}a{{ 1 }}{% set r = 2 %}{% endset %}{{ q }}{{ r }}{% set a, b = 1, 2 %}{{ b }}",
    "{% set ns = namespace(a=1) %}{% for i in [1, 2] %}{% set ns.a = ns.a + i %}{% endfor %}"
    "{{ ns.b }}{{ ns['a'] }}",
    "a\n  {% if d.z %}\nb{% elif d.t %}\n c \n  {%+ else %}d{% endif %}\n  {# x #}\ne "
    "{{- ' f' }}\n{% raw %}{{ g }}{% endraw %}",
]
NOT_REPRODUCED = [
    f"{{{{ {text} }}}}" for text in ("d.s|capitalize", "d.s.find('é')", "d.s|e", "7 / 2", "0 and 1", "-d.i")
]
SNIPPETS = [
    *(f"{{{{ {text} }}}}" for line in _EXPRESSIONS.strip().splitlines() for text in line.split(" ; ")),
    *_STATEMENTS,
    *NOT_REPRODUCED,
]
TEMPLATE = (
    "".join(f"{{% if case == {n} %}}{snippet}{{% endif %}}" for n, snippet in enumerate(SNIPPETS)) + "|"
)
