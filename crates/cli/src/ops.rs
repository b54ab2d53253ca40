//! `millstream ops`.

use std::collections::BTreeMap;

use itertools::Itertools;
use millstream::operators::{Direction, Parameter, Type, catalogue};

use crate::{Context, Failure, Outcome};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this operator
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The records that have been named, which are listed at the end.
type Records<'a> = BTreeMap<&'a str, &'a [Parameter]>;

pub fn main(arguments: &Arguments, context: &mut Context<'_>) -> Outcome {
    let is_wanted =
        |name: &str| arguments.name.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
    let operators = catalogue().iter().filter(|operator| is_wanted(operator.name)).collect_vec();
    if operators.is_empty() {
        let names = catalogue().iter().map(|operator| operator.name).join(", ");
        return Err(Failure::Usage(format!("there is no such operator among {names}")));
    }
    if arguments.json {
        return context.json(&operators);
    }
    let mut records = Records::new();
    for operator in operators {
        writeln!(context.out, "{} (id {}): {}", operator.name, operator.id, operator.summary)?;
        for (stage, block) in [
            ("creation", &operator.creation),
            ("initialization", &operator.initialization),
            ("execution", &operator.execution),
        ] {
            writeln!(context.out, "  {stage}, {} bytes", block.bytes)?;
            list(&block.parameters, &mut records, context)?;
        }
        writeln!(context.out)?;
    }
    for (name, fields) in records {
        writeln!(context.out, "{name}")?;
        list(fields, &mut Records::new(), context)?;
    }
    Ok(())
}

fn list<'a>(
    parameters: &'a [Parameter],
    records: &mut Records<'a>,
    context: &mut Context<'_>,
) -> Outcome {
    for Parameter { name, ty, direction, offset } in parameters {
        let direction = match direction {
            Direction::Input => "in",
            Direction::Output => "out",
            Direction::InputOutput => "in, out",
        };
        writeln!(
            context.out,
            "    {offset:4}  {name:18}  {direction:7}  {}",
            name_of(ty, records)
        )?;
    }
    Ok(())
}

fn name_of<'a>(ty: &'a Type, records: &mut Records<'a>) -> String {
    match ty {
        Type::Integer => "integer".into(),
        Type::Float => "float".into(),
        Type::Flag => "flag".into(),
        Type::Resource => "resource".into(),
        Type::Choice { choices } => choices.join(" | "),
        Type::List { count, of } => format!("[{}; {count}]", name_of(of, records)),
        Type::Optional { of } => format!("optional {}", name_of(of, records)),
        Type::Record { name, fields } => {
            records.insert(name, fields);
            name.to_string()
        }
    }
}
