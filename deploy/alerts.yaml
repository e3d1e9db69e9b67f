# Prometheus rules. See docs/deploy.md.
groups:
  - name: glmpatch
    rules:
      - alert: GlmpatchServesStock
        expr: max without (op) (glmpatch:op_at_work) == 0
        for: 5m
        annotations:
          summary: No kernel of glmpatch is at work on {{ $labels.instance }}. Run glmpatch status.
      - alert: GlmpatchDroppedAPatch
        expr: glmpatch:dropped == 1
        annotations:
          summary: "{{ $labels.instance }} runs without {{ $labels.patch }} ({{ $labels.cause }})."
      - alert: GlmpatchOpServesFewSteps
        expr: |
          rate(glmpatch:op_steps_total{op=~"moe|sparse_mla", kind="decode"}[15m])
            / ignoring (op) group_left rate(glmpatch:steps_total{kind="decode"}[15m]) < 0.5
        for: 15m
        annotations:
          summary: Most decode steps on {{ $labels.instance }} leave {{ $labels.op }} to stock.
