document.body.append(
  h("main", masthead(), outcome(), figures(), breakdowns(), timeline(), graph(), board(), costs(), closing()),
  panel,
  tip,
);
followAddress();
