version: 1
ranks_per_host: 4
memory: 24GiB
flops: 165TFLOP/s
bandwidth_within: 25GB/s
bandwidth_between: 10Gb/s
latency_within: 8us
latency_between: 50us
