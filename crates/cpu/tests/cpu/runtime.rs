//! Donation, ordering, errors and memory.

use std::sync::Arc;

use millstream_compiler::Plan;
use millstream_compiler::plan::{Base, Command};
use millstream_runtime::{Buffer, Error, Event, Executable, HostCall, HostCallback, Settings};

use crate::plans::{add, device, download, load, raw, span, upload};

const STATE: Base = Base::Parameter(0);

fn step(program: &Executable, state: Buffer) -> Buffer {
    program.run(vec![state]).unwrap().results.remove(0)
}

/// Sends its i32 to the host, and receives the next.
fn with_host_call() -> Plan {
    let mut plan = add(0, 1);
    let (state, reply) = (span(STATE, 4), span(Base::Arena, 4));
    plan.arena_bytes = 4;
    plan.commands = vec![
        Command::Host { channel: 7, inputs: vec![(state, raw(4))], outputs: vec![(reply, raw(4))] },
        Command::Copy { from: reply, to: state },
    ];
    plan
}

#[test]
fn only_memory_that_nobody_else_sees_is_overwritten() {
    let device = device();
    let program = load(&device, &add(1, 100));
    let first = upload(&device, &[5; 100]);
    let address = first.host_address();
    let second = step(&program, first);
    assert_eq!(second.host_address(), address);
    let third = step(&program, second.clone());
    assert_eq!((download(&second), download(&third)), (vec![6; 100], vec![7; 100]));
}

#[test]
fn a_run_in_place_waits_for_nothing_and_writes_nothing_that_is_shared() {
    let device = device();
    let (program, stream) = (load(&device, &add(1, 1)), device.new_stream().unwrap());
    let first = program.run_on(&stream, vec![upload(&device, &[5])], None);
    let mut state = first.unwrap().results.remove(0);
    let ran = |state: &mut Buffer| program.try_run_in_place(&stream, &mut [state], false).unwrap();
    assert!(ran(&mut state));

    let shared = state.clone();
    assert!(!ran(&mut state));
    drop(shared);
    assert!(!ran(&mut upload(&device, &[1, 2])));
    let (gate, open) = Event::pending();
    stream.wait_for(&gate);
    assert!(!ran(&mut state));
    open.complete(Err(Error::Callback("no".into())));
    assert!(stream.record().wait().is_err());
    assert!(!ran(&mut state));
    assert!(stream.synchronize().is_err());
    assert!(ran(&mut state));
    assert_eq!(download::<i32>(&state), [8]);
}

#[test]
fn lent_memory_is_not_copied_or_written() {
    #[repr(align(64))]
    struct Aligned([u8; 4]);
    let device = device();
    let owner = Arc::new(Aligned(3i32.to_le_bytes()));
    // SAFETY: the clone keeps the bytes alive, and they never change.
    let lent = unsafe { device.borrow(&owner.0, owner.clone()) }.unwrap();
    assert_eq!(lent.host_address().unwrap().as_ptr().cast_const(), owner.0.as_ptr());
    assert_eq!(download::<i32>(&step(&load(&device, &add(1, 1)), lent)), [4]);
    assert_eq!((owner.0, Arc::strong_count(&owner)), (3i32.to_le_bytes(), 1));
}

#[test]
fn a_buffer_that_another_stream_has_yet_to_read_is_not_overwritten() {
    let device = device();
    let program = load(&device, &add(1, 1));
    let (gate, open) = Event::pending();
    let held = device.new_stream().unwrap();
    held.wait_for(&gate);
    let input = upload(&device, &[10]);
    let late = program.run_on(&held, vec![input.clone()], None).unwrap().results.remove(0);
    assert_eq!(download::<i32>(&step(&program, input)), [11]);
    assert!(!late.ready().is_ready());
    open.complete(Ok(()));
    assert_eq!(download::<i32>(&step(&program, late)), [12]);
}

#[test]
fn loops_and_branches_run_inside_a_plan() {
    let device = device();
    let mut plan = add(-1, 1);
    let decrement = || add(-1, 1).commands;
    let repeat = |count| vec![Command::Repeat { count, body: decrement() }];
    let state = span(STATE, 4);
    plan.commands = vec![Command::Case {
        index: state,
        branches: vec![
            repeat(5),
            repeat(0),
            vec![Command::While { condition: decrement(), flag: state, body: repeat(2) }],
        ],
    }];
    let program = load(&device, &plan);
    for (start, end) in [(0, -5), (1, 1), (7, 0), (-255, -256)] {
        assert_eq!(download::<i32>(&step(&program, upload(&device, &[start]))), [end]);
    }
}

#[test]
fn a_host_callback_may_run_programs() {
    let device = device();
    let inner = load(&device, &add(100, 1));
    let callback: HostCallback = Arc::new(move |mut call: HostCall<'_>| {
        assert_eq!(call.channel, 7);
        step(&inner, inner.device().upload(call.inputs[0].1)?).read(0, call.outputs[0].1)
    });
    let stream = device.default_stream().unwrap();
    let outer = load(&device, &with_host_call());
    let run = outer.run_on(&stream, vec![upload(&device, &[1])], Some(callback)).unwrap();
    assert_eq!(download::<i32>(&run.results[0]), [101]);
}

#[test]
fn an_error_reaches_dependent_work_and_sticks_only_to_a_private_stream() {
    let device = device();
    let (failing, program) = (load(&device, &with_host_call()), load(&device, &add(1, 1)));
    let error = Error::Callback("no".into());
    let refuse: HostCallback = Arc::new(|_| Err(Error::Callback("no".into())));
    for (stream, sticky) in [(device.default_stream(), false), (device.new_stream(), true)] {
        let stream = stream.unwrap();
        let run = |program: &Executable, state| {
            program.run_on(&stream, vec![state], Some(refuse.clone())).unwrap().results.remove(0)
        };
        let dependent = run(&program, run(&failing, upload(&device, &[1])));
        assert_eq!(dependent.to_vec(), Err(error.clone()));
        assert_eq!(run(&program, upload(&device, &[1])).ready().wait().is_err(), sticky);
        assert_eq!(stream.synchronize().is_err(), sticky);
        assert_eq!(download::<i32>(&run(&program, upload(&device, &[1]))), [2]);
    }
}

#[test]
fn wrong_arguments_are_named() {
    let program = load(&device(), &add(1, 2));
    let refusal = |arguments| program.run(arguments).err().unwrap().to_string();
    assert!(refusal(vec![]).contains("takes 1 arguments, not 0"));
    assert!(refusal(vec![upload(program.device(), &[1])]).contains("argument 0 has 4 bytes"));
    assert!(refusal(vec![upload(&device(), &[1, 2])]).contains("another device"));
}

#[test]
fn running_out_of_memory_is_an_error_with_sizes_and_the_next_program_runs() {
    const LIMIT: usize = 1 << 20;
    let device = millstream_cpu::open(&Settings { memory: Some(LIMIT), ..<_>::default() }).unwrap();
    let with_arena = |arena_bytes| load(&device, &Plan { arena_bytes, ..add(1, 1) });
    let refusal = with_arena(LIMIT).run(vec![upload(&device, &[1])]).err().unwrap();
    let expected =
        Error::OutOfMemory { device: "cpu".into(), requested: LIMIT, in_use: 64, limit: LIMIT };
    assert_eq!(refusal, expected);
    assert_eq!(download::<i32>(&step(&with_arena(LIMIT * 3 / 4), upload(&device, &[1]))), [2]);
    // The idle arena makes way.
    assert_eq!(device.upload(&vec![0; LIMIT / 2]).unwrap().bytes(), LIMIT / 2);
}

#[test]
fn many_threads_share_a_device_and_leave_no_memory_behind() {
    let device = device();
    std::thread::scope(|scope| {
        for thread in 0..16 {
            let device = &device;
            scope.spawn(move || {
                let program = load(device, &add(thread % 4, 50));
                let state =
                    (0..100).fold(upload(device, &[0; 50]), |state, _| step(&program, state));
                assert_eq!(download::<i32>(&state), [thread as i32 % 4 * 100; 50]);
            });
        }
    });
    device.trim();
    let stats = device.stats();
    assert_eq!((stats.executions, stats.bytes_in_use, stats.bytes_pooled), (1600, 0, 0));
}
