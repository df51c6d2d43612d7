; Runs a stretch of kernels on TVM's threads. The words that start with a dollar are filled in for each library.

; TVM's loader sets this.
@__TVMBackendParallelLaunch = linkonce global ptr null
; A profiler may set this to a function, which then gets the name of each kernel as that ends.
@lockstep_probe = global ptr null

declare i32 @sched_yield()

; A frame starts with the count of arrivals, which has a cache line to itself.
define internal i32 @run(ptr %body, ptr %frame, i1 %is_parallel) {
  store i32 0, ptr %frame
  br i1 %is_parallel, label %together, label %alone
together:
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %launched = call i32 %launch(ptr %body, ptr %frame, i32 0)
  ret i32 %launched
alone:
  %team = alloca {ptr, i32}
  store {ptr, i32} {ptr null, i32 1}, ptr %team
  %status = call i32 %body(i32 0, ptr %team, ptr %frame)
  ret i32 %status
}

; Waits until all threads have arrived. One that waits long gives up its CPU, which another may need.
define internal void @meet(ptr %arrivals, i32 %threads) {
entry:
  %before = atomicrmw add ptr %arrivals, i32 1 acq_rel
  %ahead = urem i32 %before, %threads
  %start = sub i32 %before, %ahead
  %all = add i32 %start, %threads
  br label %look
look:
  %tries = phi i32 [0, %entry], [%more, %spin], [%tries, %yield]
  %count = load atomic i32, ptr %arrivals acquire, align 4
  %is_over = icmp uge i32 %count, %all
  br i1 %is_over, label %done, label %wait
wait:
  %is_long = icmp uge i32 %tries, 500
  br i1 %is_long, label %yield, label %spin
spin:
  call void asm sideeffect "$pause", ""()
  %more = add i32 %tries, 1
  br label %look
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}

define internal void @report(ptr %arrivals, i32 %thread, i32 %threads, ptr %name) {
  %probe = load ptr, ptr @lockstep_probe
  %is_unset = icmp eq ptr %probe, null
  br i1 %is_unset, label %done, label %gather
gather:
  call void @meet(ptr %arrivals, i32 %threads)
  %is_first = icmp eq i32 %thread, 0
  br i1 %is_first, label %tell, label %part
tell:
  call void %probe(ptr %name)
  br label %part
part:
  call void @meet(ptr %arrivals, i32 %threads)
  br label %done
done:
  ret void
}
