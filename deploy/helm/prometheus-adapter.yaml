# A rule for prometheus-adapter's config, through which the chart's autoscalers read a pool's demand.
rules:
  - seriesQuery: tempoact_model_demand_workers
    resources:
      overrides:
        namespace: {resource: namespace}
        service: {resource: service}
    metricsQuery: max(<<.Series>>{<<.LabelMatchers>>}) by (<<.GroupBy>>)
