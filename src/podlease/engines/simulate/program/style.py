"""The report's style sheet. It is Python because that is what gets sent to a pod."""

# Stances run from orange to blue, which readers with any common colour blindness can tell apart.
CSS = """
:root { color-scheme: light dark;
  --page: #f7f6f2; --card: #fff; --ink: #1d2129; --quiet: #5d6472; --rule: #e0ded6; --link: #1f5fa8;
  --warning: #b4480f; --wash: 90%; --deep: 27% }
@media (prefers-color-scheme: dark) { :root {
  --page: #14161b; --card: #1d2027; --ink: #e8e9ec; --quiet: #a0a7b4; --rule: #333844; --link: #8fbdf0;
  --warning: #f0a672; --wash: 25%; --deep: 85% } }
.s0 { --tone: #bf4d14; --on: #fff } .s1 { --tone: #f0a672; --on: #1d2129 }
.s2 { --tone: #b9bcc4; --on: #1d2129 } .s3 { --tone: #82b4e6; --on: #1d2129 }
.s4 { --tone: #2a6cb8; --on: #fff } .none { --tone: var(--rule); --on: var(--quiet) }
.c0 { --tone: #2f7fd1 } .c1 { --tone: #d9640f } .c2 { --tone: #12996f } .c3 { --tone: #c568a0 }
.c4 { --tone: #b8940a } .c5 { --tone: #8568d4 } .c6 { --tone: #3fb0d0 } .c7 { --tone: #838996 }
* { box-sizing: border-box; margin: 0 }
body { background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 16px/1.55 system-ui, -apple-system, "Segoe UI", sans-serif }
main { max-width: 58rem; margin: auto; padding: clamp(1.5rem, 6vw, 4rem) clamp(.9rem, 4vw, 2rem) }
h1, h2, dd { font-family: Charter, "Iowan Old Style", Georgia, serif; font-weight: 700; line-height: 1.15 }
h1 { font-size: clamp(1.8rem, 5.5vw, 2.8rem); margin: .4rem 0 1rem }
h1.long { font-size: 1.25rem; line-height: 1.4 }
h2 { font-size: 1.5rem; margin: 2.8rem 0 1rem }
h3 { font-size: 1rem; line-height: 1.3 }
a { color: var(--link) }
.eyebrow { color: var(--link); font-size: .8rem; font-weight: 600; letter-spacing: .1em;
  text-transform: uppercase }
.lede { font-size: 1.15rem }
.quiet, dt, footer, summary, .note { color: var(--quiet); font-size: .875rem }
.note { border-left: 3px solid var(--rule); margin-top: 1rem; padding-left: .8rem }
.warning { border-color: var(--warning); color: var(--warning) }
.figures { display: grid; grid-template-columns: repeat(4, 1fr); gap: 1rem; margin-top: 1.8rem }
.figures div { border-top: 2px solid var(--ink); padding-top: .4rem }
dd { font-size: 2rem }
.card { background: var(--card); border: 1px solid var(--rule); border-radius: 10px;
  padding: clamp(.8rem, 3vw, 1.25rem) }
figcaption, .path, .byline { display: flex; flex-wrap: wrap; align-items: center; gap: .1rem .7rem }
.chip { font-size: .8125rem; white-space: nowrap }
.chip::before { content: ""; display: inline-block; width: .75em; height: .75em; margin-right: .4em;
  border-radius: 50%; background: var(--tone) }
.axes { margin: 1rem 0 .5rem 2.6rem }
svg { display: block }
rect { fill: var(--tone) }
.plot { overflow: visible; font-size: 12px }
.plot rect { shape-rendering: crispEdges }
.plot line { stroke: var(--rule) }
.plot .mean { stroke: var(--ink); stroke-width: 2; stroke-linecap: round }
.plot circle { fill: var(--tone, var(--ink)) }
.plot polyline, .plot polygon { stroke: var(--tone); stroke-linejoin: round; vector-effect: non-scaling-stroke }
.plot polyline { fill: none; stroke-width: 3 }
.plot .run { stroke-width: 1; opacity: .5 }
.plot .band { fill: var(--tone); stroke-width: 2; opacity: .16 }
.plot line.event { stroke: var(--ink); stroke-dasharray: 4 3 }
.plot text.event { fill: var(--ink); font-weight: 600 }
.plot .over { stroke: var(--card); stroke-width: 6; paint-order: stroke }
.news { border-left: 2px dashed var(--ink); margin: .6rem 0; padding-left: .7rem; font-size: .9375rem }
.key { white-space: normal }
.findings { margin-top: 1rem; padding-left: 1.2rem }
.intro { margin: -.5rem 0 1rem }
.plot text { fill: var(--quiet) }
.plot .count { fill: var(--on); font-weight: 600; pointer-events: none }
.mid { text-anchor: middle } .end { text-anchor: end }
summary { cursor: pointer; padding: .3rem 0 }
.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: .875rem; overflow-wrap: normal }
th, td { border-bottom: 1px solid var(--rule); padding: .3rem .5rem; text-align: right }
td a { white-space: nowrap }
.persona { display: flex; flex-direction: column; gap: .6rem; margin-bottom: 1rem }
.strip { display: flex; height: 10px; border-radius: 5px; overflow: hidden }
.strip i { background: var(--tone) }
.steps { list-style: none; padding: 0; color: var(--quiet); font-size: .875rem }
.steps li { border-left: 4px solid var(--tone); margin-top: .6rem; padding-left: .8rem }
.steps p { color: var(--ink); font-size: 1rem }
mark { background: var(--tone); color: var(--on); border-radius: 4px; padding: .1em .4em; font-weight: 600 }
.answer { margin-top: .6rem }
.who, .post { display: flex; gap: .75rem }
.who > div, .post > div { flex: 1; min-width: 0 }
.avatar { flex: none; display: grid; place-items: center; width: 2.4rem; height: 2.4rem; overflow: hidden;
  border-radius: 50%; font-size: .8rem; font-weight: 600; white-space: nowrap;
  background: hsl(var(--hue) 35% var(--wash)); color: hsl(var(--hue) 45% var(--deep)) }
.thread { margin-bottom: 1rem }
.thread .post + details { margin: .3rem 0 0 1.15rem; border-left: 2px solid var(--rule); padding-left: 1.9rem }
.replies .post { margin-top: .8rem }
.name { color: inherit; font-weight: 600; text-decoration: none }
:target { outline: 2px solid var(--link); outline-offset: 4px; border-radius: 6px; scroll-margin: 30vh }
footer { border-top: 1px solid var(--rule); margin-top: 3rem; padding-top: 1rem }
@media (max-width: 34rem) {
  .figures { grid-template-columns: 1fr 1fr }
  .thread .post + details { padding-left: .7rem }
  .replies .avatar { display: none } }
@media print { * { print-color-adjust: exact } .persona, .post, figure { break-inside: avoid } }
"""
