// Names are the user's, so they only ever become text nodes. Only open modules are laid out, and only what is large
// enough to see is drawn, so the size of the model does not matter.
(() => {
  "use strict";
  const byId = (id) => document.getElementById(id);
  const profile = JSON.parse(byId("data").textContent);
  const MOST_CELLS = 300; // in one module
  const MOST_ROWS = 60;
  const OPENED_AT_FIRST = 200; // cells
  const HEADER = 18; // pixels
  const LETTER = 7.5; // pixels
  const KINDS = [
    ["attention", /Attention|Softmax/],
    ["convolution", /Conv/],
    ["product", /MatMul|Gemm|Einsum|LSTM|GRU|RNN/],
  ];
  const ON_CUDA = { cuda: "on the device", cpu: "on the CPU", shapes: "on the CPU, as sizes", nowhere: "has no kernel" };
  const view = { file: null, root: null, top: null, selected: null, measure: "seconds", matches: null };

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  }

  function button(className, onClick, ...children) {
    return Object.assign(element("button", className, ...children), { onclick: onClick });
  }

  function scaled(number, unit) {
    const [prefix, scale] = [["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3]].find((pair) => number >= pair[1]) ?? ["", 0];
    return scale ? `${(number / scale).toFixed(1)} ${prefix}${unit}` : `${number} ${unit}`;
  }

  const FORMATS = {
    seconds: (seconds) => `${(seconds * 1e3).toFixed(seconds >= 0.1 ? 1 : seconds >= 1e-3 ? 2 : 3)} ms`,
    flops: (flops) => scaled(flops, "FLOP"),
    bytes: (bytes) => scaled(bytes, "B"),
  };
  const sizeOf = (item) => item.cost[view.measure];
  const largestFirst = (items) => [...items].sort((first, second) => sizeOf(second) - sizeOf(first));
  const shareOf = (item, whole = view.root) => (100 * sizeOf(item)) / (sizeOf(whole) || 1);
  const lineage = (item) => (item ? [...lineage(item.parent), item] : []);

  function group(name, path, parent) {
    return { name, path, parent, items: [], cost: { seconds: 0, flops: 0, bytes: 0 }, times: {} };
  }

  function add(owner, leaf) {
    for (const measure in owner.cost) owner.cost[measure] += leaf.cost[measure];
    owner.times[leaf.kind] = (owner.times[leaf.kind] ?? 0) + leaf.cost.seconds;
    if (!(owner.times[owner.kind] > owner.times[leaf.kind])) owner.kind = leaf.kind;
  }

  function treeOf(file) {
    const root = group(file.title, "", null);
    const modules = new Map([["", root]]);
    const moduleAt = (path) => {
      if (!modules.has(path)) {
        const dot = path?.lastIndexOf(".") ?? -1;
        const parent = dot > 0 ? moduleAt(path.slice(0, dot)) : root;
        modules.set(path, group(path?.slice(dot + 1) ?? "(unknown)", path ?? "(unknown)", parent));
        parent.items.push(modules.get(path));
      }
      return modules.get(path);
    };
    root.leaves = file.kernels.map((kernel) => {
      const kind = KINDS.find((pair) => pair[1].test(kernel.operator))?.[0] ?? (kernel.cost.flops ? "other" : "movement");
      const leaf = { name: kernel.operator, kernel, kind, cost: kernel.cost, parent: moduleAt(kernel.module) };
      leaf.text = [kernel.operator, kernel.module, kernel.source, kernel.guard, ...kernel.nodes, ...kernel.outputs].join(" ").toLowerCase();
      leaf.parent.items.push(leaf);
      for (let owner = leaf.parent; owner; owner = owner.parent) add(owner, leaf);
      return leaf;
    });
    openFirstLevels(root);
    return root;
  }

  // A level at a time, so that repeated layers look alike.
  function openFirstLevels(root) {
    for (let level = [root], cells = 0; level.length; ) {
      const within = level.flatMap((module) => module.items);
      cells += within.length;
      if (cells > OPENED_AT_FIRST) return;
      level.forEach((module) => (module.isOpen = true));
      level = within.filter((item) => item.items?.some((member) => member.items));
    }
  }

  function shownIn(item) {
    if (!item.items || !(item.isOpen || item === view.top)) return null;
    const items = largestFirst(item.items);
    if (items.length <= MOST_CELLS) return items;
    const rest = group(`${(items.length - MOST_CELLS).toLocaleString("en")} more`, item.path, item);
    rest.items = items.slice(MOST_CELLS);
    rest.items.forEach((member) => add(rest, member));
    rest.isRest = true;
    return [...items.slice(0, MOST_CELLS), rest];
  }

  function draw() {
    const map = byId("map");
    const tree = d3.hierarchy(view.top, shownIn);
    tree.each((node) => (node.value = sizeOf(node.data)));
    const hasHeader = (node) => node.depth && node.y1 - node.y0 > 2 * HEADER;
    d3.treemap()
      .size([map.clientWidth, map.clientHeight])
      .paddingInner(2)
      .paddingOuter((node) => (node.depth ? 2 : 0))
      .paddingTop((node) => (hasHeader(node) ? HEADER : node.depth ? 2 : 0))
      .round(true)(tree);
    const visible = tree.descendants().filter((node) => node.depth && node.x1 - node.x0 >= 2 && node.y1 - node.y0 >= 2);
    map.replaceChildren(...visible.map((node) => cellOf(node, !node.children || hasHeader(node))));
    byId("path").replaceChildren(...lineage(view.top).map((item) => button("", () => enlarge(item), item.name)));
    describe();
  }

  function cellOf({ data: item, children, x0, x1, y0, y1 }, hasRoom) {
    const size = FORMATS[view.measure](sizeOf(item));
    const [width, height] = [x1 - x0, y1 - y0];
    const isBeside = width > LETTER * (item.name.length + size.length + 2);
    const isBelow = !children && height > 2 * HEADER && width > LETTER * size.length;
    const name = hasRoom && width > 4 * LETTER && height > 14 ? [element("span", "", item.name)] : [];
    const label = name.length && (isBeside || isBelow) ? [...name, element("small", "", size)] : name;
    const cell = button(`cell ${item.kind}`, (event) => click(item, event), ...label);
    cell.classList.toggle("module", Boolean(item.items));
    cell.classList.toggle("open", Boolean(children));
    cell.classList.toggle("selected", item === view.selected);
    cell.classList.toggle("unmatched", Boolean(view.matches) && !item.isRest && !view.matches.within.has(item));
    cell.title = `${item.path ?? item.name}: ${size}`;
    if (item.items) cell.setAttribute("aria-expanded", Boolean(children));
    Object.assign(cell.style, { left: `${x0}px`, top: `${y0}px`, width: `${width}px`, height: `${height}px` });
    return cell;
  }

  // The first click of two redraws the map, so the second may fall on another cell.
  function click(item, event) {
    if (event.detail === 2 && view.selected) return enlarge(view.selected.items ? view.selected : view.selected.parent);
    view.selected = item;
    if (item.isRest) return enlarge(item);
    if (item.items) item.isOpen = !item.isOpen;
    draw();
  }

  function enlarge(item) {
    view.top = view.selected = item;
    item.isOpen = true;
    draw();
  }

  function reveal(item) {
    const above = lineage(item.parent);
    above.forEach((module) => (module.isOpen = true));
    if (!above.includes(view.top)) view.top = view.root;
    view.selected = item;
    draw();
  }

  function rows(title, items, whole, label, onClick = reveal) {
    const shown = largestFirst(items).slice(0, MOST_ROWS).map((item) => {
      const size = element("small", "", FORMATS[view.measure](sizeOf(item)));
      const row = button(`row ${item.kind}`, () => onClick(item), element("span", "", label(item)), size);
      row.style.setProperty("--share", `${shareOf(item, whole)}%`);
      return row;
    });
    const rest = items.length > MOST_ROWS ? [element("p", "aside", `and ${(items.length - MOST_ROWS).toLocaleString("en")} more`)] : [];
    return items.length ? [element("h3", "", title), ...shown, ...rest] : [];
  }

  function facts(entries) {
    const given = Object.entries(entries).filter((entry) => entry[1]);
    return element("dl", "", ...given.flatMap(([term, text]) => [element("dt", "", term), element("dd", "", text)]));
  }

  function costFacts({ cost }) {
    const share = (100 * cost.seconds) / (view.root.cost.seconds || 1);
    return { Time: `${FORMATS.seconds(cost.seconds)}, ${share.toFixed(1)}%`, Arithmetic: FORMATS.flops(cost.flops), Traffic: FORMATS.bytes(cost.bytes) };
  }

  function grouped(leaves, field) {
    const groups = new Map();
    for (const leaf of leaves.filter((leaf) => leaf.kernel[field] && leaf.kernel.calls)) {
      const name = leaf.kernel[field];
      if (!groups.has(name)) groups.set(name, group(name));
      add(groups.get(name), leaf);
    }
    return [...groups.values()];
  }

  const leavesOf = (item) => (item.items ? item.items.flatMap(leavesOf) : [item]);
  const placeOf = (leaf) => (leaf.parent.path ? `${leaf.name} in ${leaf.parent.path}` : leaf.name);

  function ofKernel(leaf) {
    const { kernel } = leaf;
    return [facts({
      ...costFacts(leaf),
      Module: kernel.module,
      Source: kernel.source,
      Inputs: kernel.inputs.join("\n"),
      Outputs: kernel.outputs.join("\n"),
      Calls: kernel.calls ? `${kernel.calls} in a run` : "none: its branch was not taken",
      "Ran on": kernel.provider?.toUpperCase(),
      "With CUDA": ON_CUDA[kernel.on_cuda],
      Requires: kernel.guard,
      Nodes: kernel.nodes.join(", ") || "none: ONNX Runtime added it",
    })];
  }

  function ofModule(module) {
    const leaves = leavesOf(module);
    const ran = leaves.filter((leaf) => leaf.kernel.calls);
    const searchFor = (item) => search((byId("search").value = item.name));
    const guards = module === view.root
      ? view.file.guards.map((guard) => guard.condition + (guard.source && ` (${guard.source})`))
      : leaves.map((leaf) => leaf.kernel.guard).filter(Boolean);
    const offDevice = leaves.filter((leaf) => ["cpu", "nowhere"].includes(leaf.kernel.on_cuda));
    return [
      facts({
        ...costFacts(module),
        Nodes: `${ran.length.toLocaleString("en")} ran, of ${leaves.length.toLocaleString("en")}`,
        "With CUDA": offDevice.length ? `${offDevice.length} would leave the device` : "all on the device",
        Requires: [...new Set(guards)].slice(0, MOST_ROWS).join("\n"),
      }),
      ...rows("Within it", module.items, module, (item) => item.name),
      ...rows("Would leave the CUDA device", offDevice, module, placeOf),
      ...rows("By operator", grouped(leaves, "operator"), module, (item) => item.name, searchFor),
      ...rows("By source line", grouped(leaves, "source"), module, (item) => item.name, searchFor),
    ];
  }

  function describe() {
    const { selected, matches } = view;
    const item = selected ?? (matches ? null : view.top);
    const own = item ? [element("h2", "", item.path || item.name), ...(item.items ? ofModule(item) : ofKernel(item))] : [];
    const found = matches
      ? [element(item ? "h3" : "h2", "", matches.name), facts(costFacts(matches)), ...rows("Matches", matches.items, matches, placeOf)]
      : [];
    byId("details").replaceChildren(...own, ...found);
  }

  function search(text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    view.matches = view.selected = null;
    if (words.length) {
      const items = view.root.leaves.filter((leaf) => words.every((word) => leaf.text.includes(word)));
      const name = `${items.length.toLocaleString("en")} of ${view.root.leaves.length.toLocaleString("en")} nodes match`;
      view.matches = { ...group(name), items, within: new Set() };
      for (const leaf of items) {
        add(view.matches, leaf);
        for (let item = leaf; item && !view.matches.within.has(item); item = item.parent) view.matches.within.add(item);
      }
    }
    draw();
  }

  function latencyCard(title, latency, ...more) {
    const spread = `${FORMATS.seconds(latency.lower_quartile)} to ${FORMATS.seconds(latency.upper_quartile)}`;
    return [title, element("b", "", FORMATS.seconds(latency.median)), element("div", "aside", [`middle half ${spread}`, ...more].join(" · "))];
  }

  function choose(file) {
    view.file = file;
    view.root = view.top = file.tree ??= treeOf(file);
    const inputs = Object.entries(file.inputs).map((entry) => entry.join(" "));
    const threads = `${profile.threads} thread${profile.threads === 1 ? "" : "s"}`;
    const rest = inputs.length > 4 ? [`${inputs.length - 4} more inputs`] : [];
    byId("setting").textContent = [`On ${file.provider.toUpperCase()} with ${threads}`, ...inputs.slice(0, 4), ...rest].join(" · ");
    const cards = profile.files.map((other) => {
      const content = latencyCard(other.title, other.latency, `peak memory ${FORMATS.bytes(other.memory.peak)}`);
      const card = button("card", () => choose(other), ...content);
      card.setAttribute("aria-pressed", other === file);
      return card;
    });
    const eager = profile.eager ? [element("div", "card", ...latencyCard("eager PyTorch", profile.eager))] : [];
    byId("files").replaceChildren(...cards, ...eager);
    search(byId("search").value);
  }

  byId("notes").append(...profile.notes.map((note) => element("div", "", note)));
  byId("search").oninput = (event) => search(event.target.value);
  byId("measure").onchange = (event) => {
    view.measure = event.target.value;
    draw();
  };
  window.onresize = draw;
  choose(profile.files[0]);
})();
